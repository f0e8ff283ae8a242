package cluster

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

// inspectWait bounds the wait for members that do not answer.
const inspectWait = 2 * time.Second

// Status is a cluster's entry in GET /etcd/status.
type Status struct {
	Ready bool `json:"ready"`
	// Reason says why it is not ready.
	Reason string `json:"reason,omitempty"`
	// Role is "proxy", "learner" or "voter".
	Role string `json:"role"`

	// Version is that of the member in use. Alarms names those that any member has raised.
	Version string   `json:"version"`
	Alarms  []string `json:"alarms"`
	Auth    bool     `json:"auth"`

	Revision         int64 `json:"revision"`
	UpstreamRevision int64 `json:"upstream_revision"`
	CompactRevision  int64 `json:"compact_revision"`
	// UpstreamCompactRevision is etcd's. With history, CompactRevision is older.
	UpstreamCompactRevision int64 `json:"upstream_compact_revision"`
	// MirrorPrefix is empty if all keys are mirrored.
	MirrorPrefix keyspace.Text `json:"mirror_prefix"`
	// MirrorChecks counts the comparisons with etcd, and MirrorDifferences those that found one.
	MirrorChecks      int64 `json:"mirror_checks"`
	MirrorDifferences int64 `json:"mirror_differences"`
	// LagSeconds is the age of the oldest write that the mirror lacks.
	LagSeconds float64 `json:"lag_seconds"`

	Watches         int64            `json:"watches"`
	CatchingUp      int64            `json:"catching_up"`
	Streams         int64            `json:"streams"`
	UpstreamWatches int64            `json:"upstream_watches"`
	Reseeds         int64            `json:"reseeds"`
	Cancels         map[string]int64 `json:"cancels"`
	// Events counts those queued since the start, once for each watch.
	Events int64 `json:"events"`

	// Clients counts the accounts, and Refusals what limit and quota have refused, by reason.
	Clients  int64            `json:"clients"`
	Refusals map[string]int64 `json:"refusals"`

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

	// Healthy is whether it serves a linearizable read, and Reason why not.
	Healthy bool   `json:"healthy"`
	Reason  string `json:"reason,omitempty"`
	// Leader is whether it says that it leads. That and the rest are zero if it does not answer.
	Leader      bool   `json:"leader"`
	Version     string `json:"version"`
	DBSize      int64  `json:"db_size"`
	DBSizeInUse int64  `json:"db_size_in_use"`
	// Alarms names those that it has raised.
	Alarms []string `json:"alarms"`
}

// Status returns what is known without asking etcd.
func (c *Cluster) Status() Status { return c.status(c.Upstream.Members()) }

// Inspect is Status with the version, auth and the members' conditions, for which it asks each member.
func (c *Cluster) Inspect(ctx context.Context) Status {
	ctx, cancel := context.WithTimeout(ctx, inspectWait)
	defer cancel()
	var auth bool
	var asking contain.Group
	asking.Go(func() { auth = c.Upstream.AuthEnabled(ctx) })
	asking.Go(func() { c.Upstream.CheckAlarms(ctx) })
	members := c.Upstream.Members()
	conditions := c.Upstream.Survey(ctx, members)
	asking.Wait()

	s := c.status(members)
	s.Auth = auth
	for i, condition := range conditions {
		m, own := &s.Members[i], condition.Status
		m.Healthy = condition.Fault == nil
		if !m.Healthy {
			m.Reason = condition.Fault.Error()
		}
		m.Leader, m.Version, m.DBSize, m.DBSizeInUse = own.GetLeader() == members[i].ID, own.GetVersion(), own.GetDbSize(), own.GetDbSizeInUse()
		if m.Current || s.Version == "" {
			s.Version = m.Version
		}
	}
	if s.Version == "" && s.Ready {
		// etcd may show its status only to root.
		s.Version = c.Upstream.ServerVersion(ctx)
	}
	return s
}

// alarms returns the names of those that a member has raised, or any member if that is nil.
func (c *Cluster) alarms(of *pb.Member) []string {
	names := []string{}
	for _, a := range c.Upstream.Alarms() {
		if of == nil || a.Member == of.ID {
			names = append(names, a.Type)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (c *Cluster) status(members []*pb.Member) Status {
	copied, w, l, clients := c.Mirror.Stats(), c.Watches.Stats(), c.Leases.Stats(), c.Clients.Totals()
	s := Status{
		Ready: true, Role: c.role(), LagSeconds: copied.Lag.Seconds(),
		Revision: w.Revision, UpstreamRevision: max(w.Revision, copied.Floor), CompactRevision: w.CompactRevision,
		UpstreamCompactRevision: max(w.CompactRevision, copied.Horizon),
		MirrorPrefix:            keyspace.Text(c.config.Load().Mirror.Prefix), MirrorChecks: copied.Checks, MirrorDifferences: copied.Differences,
		Watches: w.Watches, CatchingUp: w.CatchingUp, Streams: w.Streams,
		UpstreamWatches: copied.Watches, Reseeds: copied.Reseeds, Cancels: w.Cancels, Events: w.Events,
		Clients: clients.Accounts, Refusals: clients.Refused.ByReason(),
		Leases: l.Leases, StrictLeases: l.Owned, LeaseBacklog: l.Backlog,
		LeasesRevoked: l.Revoked, LeaseTakeovers: l.Takeovers, KeepAliveStreams: l.UpstreamStreams,
		Members: []Member{}, Alarms: c.alarms(nil),
	}
	if fault := cmp.Or(c.Fault(), c.Corruption()); fault != nil {
		s.Ready, s.Reason = false, fault.Error()
	}
	for _, m := range members {
		s.Members = append(s.Members, Member{
			ID: strconv.FormatUint(m.ID, 16), Name: m.Name, ClientURLs: m.ClientURLs, PeerURLs: m.PeerURLs,
			Learner: m.IsLearner, Current: m.ID == c.Upstream.Origin().Member, Alarms: c.alarms(m),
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
