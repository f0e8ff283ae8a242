package cluster

import "strconv"

// Status is a cluster's entry in GET /etcd/status.
type Status struct {
	Ready bool `json:"ready"`
	// Reason says why it is not ready.
	Reason string `json:"reason,omitempty"`
	// Role is "proxy", "learner" or "voter".
	Role string `json:"role"`
	// MemberRefused says why a standby's member is kept from serving.
	MemberRefused string `json:"member_refused,omitempty"`

	Revision         int64 `json:"revision"`
	UpstreamRevision int64 `json:"upstream_revision"`
	CompactRevision  int64 `json:"compact_revision"`
	// LagSeconds is the age of the oldest write that the mirror lacks.
	LagSeconds float64 `json:"lag_seconds"`

	Watches         int64            `json:"watches"`
	CatchingUp      int64            `json:"catching_up"`
	Streams         int64            `json:"streams"`
	UpstreamWatches int64            `json:"upstream_watches"`
	Reseeds         int64            `json:"reseeds"`
	Cancels         map[string]int64 `json:"cancels"`

	Leases           int64 `json:"leases"`
	StrictLeases     int64 `json:"strict_leases"`
	LeaseBacklog     int64 `json:"lease_backlog"`
	LeasesRevoked    int64 `json:"leases_revoked"`
	LeaseTakeovers   int64 `json:"lease_takeovers"`
	KeepAliveStreams int64 `json:"upstream_keepalive_streams"`

	Members []Member `json:"members"`
}

// A Member is an entry of etcd's member list.
type Member struct {
	// ID is in hexadecimal, as etcdctl shows it.
	ID         string   `json:"id"`
	Name       string   `json:"name"`
	ClientURLs []string `json:"client_urls"`
	PeerURLs   []string `json:"peer_urls"`
	Learner    bool     `json:"learner"`
	// Current marks the member that the proxy is using.
	Current bool `json:"current"`
}

// Status returns the present state.
func (c *Cluster) Status() Status {
	w, l := c.Watches.Stats(), c.Leases.Stats()
	s := Status{
		Ready: true, Role: c.role(), LagSeconds: w.Lag.Seconds(),
		Revision: w.Revision, UpstreamRevision: w.UpstreamRevision, CompactRevision: w.CompactRevision,
		Watches: w.Watches, CatchingUp: w.CatchingUp, Streams: w.Streams,
		UpstreamWatches: w.UpstreamWatches, Reseeds: w.Reseeds, Cancels: w.Cancels,
		Leases: l.Leases, StrictLeases: l.Owned, LeaseBacklog: l.Backlog,
		LeasesRevoked: l.Revoked, LeaseTakeovers: l.Takeovers, KeepAliveStreams: l.UpstreamStreams,
		Members: []Member{},
	}
	if fault := c.Fault(); fault != nil {
		s.Ready, s.Reason = false, fault.Error()
	}
	if node := c.Standby(); node != nil {
		if refusal := node.Refusal(); refusal != nil {
			s.MemberRefused = refusal.Error()
		}
	}
	for _, m := range c.Upstream.Members() {
		s.Members = append(s.Members, Member{
			ID: strconv.FormatUint(m.ID, 16), Name: m.Name, ClientURLs: m.ClientURLs, PeerURLs: m.PeerURLs,
			Learner: m.IsLearner, Current: m.ID == c.Upstream.Origin().Member,
		})
	}
	return s
}

func (c *Cluster) role() string {
	switch cfg := c.config.Load(); {
	case cfg.Standby != nil:
		return cfg.Standby.Role()
	case cfg.Embedded:
		return "voter"
	}
	return "proxy"
}
