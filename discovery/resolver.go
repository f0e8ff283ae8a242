package discovery

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	resolveInterval = 250 * time.Millisecond
	// maxResolveInterval spaces out tries at a service that is down, or a token
	// that is gone.
	maxResolveInterval = 2 * time.Second
)

// A Resolver finds a cluster's client URLs, and remembers them, as the token
// will expire and the members that it names may all be replaced.
type Resolver struct {
	// Client has no token if the cluster is known by its endpoints. The resolver
	// then only remembers.
	Client Client
	// PeerTLS is for asking members at their peer URLs.
	PeerTLS upstream.TLS
	// Memory keeps the members' URLs, and IDs whose they are.
	Memory, IDs Memory
	Upstream    *upstream.Upstream
	// Hosted returns the peer URL of a member of the cluster in this process, or "".
	// It is asked when nothing is remembered and the token cannot be read.
	Hosted func() string
	Log    *zap.Logger
}

// Run resolves until ctx ends.
func (r Resolver) Run(ctx context.Context) {
	stored, unread := r.recall(ctx)
	if unread != nil {
		r.Log.Error("cannot read the remembered members", zap.Error(unread))
	}
	known, logged := stored, ""
	suggested := r.suggest(known)
	if r.Client.Token != "" && !suggested {
		r.Log.Info("waiting for the token's members to form their cluster")
	}
	retry := wake.NewBackoff(resolveInterval, maxResolveInterval)
	for wait := time.Duration(0); wake.Sleep(ctx, wait); {
		if unread != nil && len(known.ClientURLs) == 0 {
			// The storage may be back, and the token gone for good.
			stored, unread = r.recall(ctx)
			known = stored
		}
		var err error
		// Until it is given a token's members, the upstream may still be on the
		// cluster of an earlier config.
		if r.Upstream.Fault() == nil && (r.Client.Token == "" || suggested) {
			known = r.observe(known)
		} else {
			known, err = r.ask(ctx, known)
			suggested = r.suggest(known)
		}
		if err == nil && !known.equal(stored) {
			if err = r.remember(ctx, known); err == nil {
				stored = known
			}
		}
		if err == nil {
			wait, logged = resolveInterval, ""
			retry.Reset()
			continue
		}
		if wait = retry.Next(); ctx.Err() == nil && err.Error() != logged {
			logged = err.Error()
			r.Log.Warn("looking for the cluster's members", zap.Error(err))
		}
	}
}

// suggest reports whether there was any member to suggest.
func (r Resolver) suggest(known remembered) bool {
	if len(known.ClientURLs) == 0 {
		return false
	}
	r.Upstream.Suggest(known.listing)
	return true
}

// observe returns the cluster's own member list, if that has been read.
func (r Resolver) observe(known remembered) remembered {
	var listed remembered
	for _, m := range r.Upstream.Members() {
		listed.add(m.ID, m.ClientURLs, m.PeerURLs)
	}
	if len(listed.ClientURLs) == 0 {
		return known
	}
	return listed
}

// ask gets the client URLs from the members, at their peer URLs. The registry is needed
// only until one has answered.
func (r Resolver) ask(ctx context.Context, known remembered) (remembered, error) {
	if r.Client.Token == "" {
		return known, nil
	}
	peerURLs := known.PeerURLs
	if len(peerURLs) == 0 {
		members, err := r.Client.Await(ctx, nil)
		if err == nil {
			peerURLs = members.URLs()
		} else if own := r.Hosted(); own != "" {
			peerURLs = []string{own}
		} else {
			return known, err
		}
	}
	return r.askPeers(ctx, peerURLs, known, r.Upstream.Origin().Cluster != 0)
}

// askPeers takes the first list that has a known member in it. Another etcd may have
// been given a dead member's address, so a proxy that is serving a cluster believes a
// list of strangers only from most of the peers. One that has just started also believes
// it from one, as a restore from a snapshot begins with one member.
func (r Resolver) askPeers(ctx context.Context, peerURLs []string, known remembered, serving bool) (remembered, error) {
	err := errors.New("no member has published a client URL yet")
	knownIDs, votes := known.ids(), map[uint64]int{}
	var strangers remembered
	for _, url := range peerURLs {
		members, failed := upstream.AskPeer(ctx, url, r.PeerTLS)
		if failed != nil {
			err = failed
		}
		var listed remembered
		for _, m := range members {
			listed.add(m.ID, m.ClientURLs, m.PeerURLs)
		}
		for _, id := range listed.ids() {
			if votes[id]++; len(knownIDs) == 0 || slices.Contains(knownIDs, id) || 2*votes[id] > len(peerURLs) {
				return listed, nil
			}
			strangers, err = listed, fmt.Errorf("another cluster answers at %s", url)
		}
	}
	if !serving && len(strangers.ClientURLs) > 0 {
		return strangers, nil
	}
	return known, err
}
