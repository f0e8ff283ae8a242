package standby

import (
	"context"
	"errors"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// A request may come just after a voter's death. electionPatience is how long it
	// waits for a new leader, and presencePatience for that voter's key to expire.
	electionPatience = 5 * time.Second
	presencePatience = 10 * time.Second
	// queuePatience is how long it waits for the node to take it up.
	queuePatience = 20 * time.Second
	// maxWaiting bounds the requests that await one promotion.
	maxWaiting = 16
)

// errUnsettled has a request made again, as its answer is about to change.
var errUnsettled = errors.New("the cluster is unsettled")

// A request asks for a promotion.
type request struct {
	replace string
	since   time.Time
	// ctx ends once nobody waits for the outcome. done has room for it.
	ctx  context.Context
	done chan error
}

// Promote makes this node a voter. replace is empty, or the name or ID of a dead
// member to remove first. If ctx ends, a promotion that has begun goes on.
func (n *Node) Promote(ctx context.Context, replace string) error {
	r := request{replace, time.Now(), ctx, make(chan error, 1)}
	for {
		if err := n.ask(ctx, r); !errors.Is(err, errUnsettled) {
			return err
		}
		if !wake.Sleep(ctx, busyInterval) {
			return refusal("%v", ctx.Err())
		}
	}
}

func (n *Node) ask(ctx context.Context, r request) error {
	cfg := n.wanted.Load()
	if cfg == nil {
		return refusal("the node has not started")
	}
	if fault := cfg.Upstream.Fault(); fault != nil {
		return r.unanswered(fault)
	}
	select {
	case n.requests <- r:
	case <-time.After(queuePatience):
		return refusal("the node is busy finding or starting its member; ask again")
	case <-n.stopped:
		return refusal("the node has stopped")
	case <-ctx.Done():
		return refusal("%v", ctx.Err())
	}
	select {
	case err := <-r.done:
		return err
	case <-n.stopped:
		return errors.New("the node stopped during its promotion, which it resumes on its return unless others have undone it")
	case <-ctx.Done():
		return ctx.Err()
	}
}

// unanswered is the outcome of r when the cluster could not be read.
func (r request) unanswered(fault error) error {
	switch {
	case errors.Is(fault, upstream.ErrCredential):
		return refusal("%v", fault)
	case time.Since(r.since) < electionPatience:
		return errUnsettled
	}
	return refusal("the cluster has no quorum, or does not answer: %v", fault)
}

func (r request) isAbandoned() bool { return r.ctx.Err() != nil }

// take answers a request, or leaves it to the end of the promotion.
func (n *Node) take(ctx context.Context, v *view, r request) {
	var me *pb.Member
	if n.dir.HasData() {
		me = v.byID(n.dir.State.MemberID)
	}
	replace := v.find(func(m *pb.Member) bool { return r.replace != "" && (m.Name == r.replace || hex(m.ID) == r.replace) })
	var err error
	switch {
	case n.ownPlan(v) && (replace == nil || replace.ID == v.plan.Replace):
		if n.promotion == nil {
			n.promotion = newPromotion()
		}
	case me != nil && n.running.Load() == nil:
		err = refusal("this node's member is not running; its log says why")
	case me != nil && !me.IsLearner && (replace == nil || replace == me):
		r.done <- nil
		return
	case me != nil:
		err = refusal("this node is a member already")
	case r.replace != "" && replace == nil && v.plan.Phase == vacant:
		err = refusal("there is no member named %q; a seat is vacant, so promote without replace", r.replace)
	case r.replace != "" && replace == nil:
		err = refusal("there is no member named %q", r.replace)
	default:
		silent := n.silent(ctx, v.voters())
		if down := v.absent(silent); len(down) < len(silent) && time.Since(r.since) < presencePatience {
			err = errUnsettled
		} else {
			err = n.begin(ctx, v, replace, down)
		}
	}
	if err != nil {
		r.done <- err
		return
	}
	if n.promotion.waiting = slices.DeleteFunc(n.promotion.waiting, request.isAbandoned); len(n.promotion.waiting) >= maxWaiting {
		r.done <- refusal("a promotion is under way, and %d requests await it already", maxWaiting)
		return
	}
	n.promotion.waiting = append(n.promotion.waiting, r)
}
