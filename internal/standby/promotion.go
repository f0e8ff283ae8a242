package standby

import (
	"context"
	"errors"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"
)

const (
	// joinTimeout bounds a promotion until its learner runs, and catchUpTimeout
	// from then on. After either it is undone.
	joinTimeout    = time.Minute
	catchUpTimeout = 30 * time.Minute
	// requestPatience is how long a request waits for the node to take it up.
	requestPatience = 20 * time.Second
	// maxWaiting bounds the requests that await one promotion.
	maxWaiting = 16
)

// A request asks for a promotion. done gets the outcome, and has room for it.
type request struct {
	replace string
	done    chan error
}

type promotion struct {
	deadline   time.Time
	catchingUp bool
	// obstacle is why the last step failed.
	obstacle error
	waiting  []chan error
}

func newPromotion() *promotion { return &promotion{deadline: time.Now().Add(joinTimeout)} }

// Promote makes this node a voter. replace is empty, or the name or ID of a dead
// member to remove first. If ctx ends, a promotion that has begun goes on.
func (n *Node) Promote(ctx context.Context, replace string) error {
	cfg := n.wanted.Load()
	if cfg == nil {
		return refusal("the node has not started")
	}
	if fault := cfg.Upstream.Fault(); fault != nil {
		return refusal("the cluster has no quorum, or does not answer: %v", fault)
	}
	r := request{replace, make(chan error, 1)}
	select {
	case n.requests <- r:
	case <-time.After(requestPatience):
		return refusal("the node is still waiting for the cluster to form")
	case <-ctx.Done():
		return refusal("%v", ctx.Err())
	}
	select {
	case err := <-r.done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// take answers a request, or leaves it to the end of the promotion.
func (n *Node) take(ctx context.Context, v *view, r request) {
	me := v.byID(n.dir.State.MemberID)
	replace := v.find(func(m *pb.Member) bool { return r.replace != "" && (m.Name == r.replace || hex(m.ID) == r.replace) })
	var err error
	switch {
	case n.ownPlan(v) && (replace == nil || replace.ID == v.plan.Replace):
		if n.promotion == nil {
			n.promotion = newPromotion()
		}
	case me != nil && !me.IsLearner && replace == nil:
		r.done <- nil
		return
	case me != nil:
		err = refusal("this node is a member already")
	case r.replace != "" && replace == nil:
		err = refusal("there is no member named %q", r.replace)
	default:
		err = n.begin(ctx, v, replace)
	}
	if err == nil && len(n.promotion.waiting) >= maxWaiting {
		err = refusal("a promotion is under way, and %d requests await it already", maxWaiting)
	}
	if err != nil {
		r.done <- err
		return
	}
	n.promotion.waiting = append(n.promotion.waiting, r.done)
}

func (n *Node) ownPlan(v *view) bool {
	return v.plan.Phase == joining && v.plan.Name == n.Member.Name && v.plan.PeerURL == n.Member.PeerURL
}

// advance does the next thing that the plan needs, whosever it is.
func (n *Node) advance(ctx context.Context, v *view) error {
	if n.ownPlan(v) {
		if n.promotion == nil {
			n.log.Info("resuming a promotion")
			n.promotion = newPromotion()
		}
		return n.join(ctx, v)
	}
	if me := v.byID(n.dir.State.MemberID); n.promotion != nil && me != nil && !me.IsLearner {
		n.conclude(nil)
	} else if n.promotion != nil {
		n.conclude(errors.New("it stalled, and another node took its plan away"))
	}
	if v.plan.Phase == undoing {
		return n.undo(ctx, v)
	}
	return n.guard(ctx, v)
}

func (n *Node) conclude(failure error) {
	if failure == nil {
		n.log.Info("this node is now a voter")
	} else {
		failure = fmt.Errorf("the promotion is being undone: %w", failure)
		n.log.Error("the promotion failed", zap.Error(failure))
		n.watchdog.restUntil = time.Now().Add(restAfterFailure)
	}
	for _, done := range n.promotion.waiting {
		done <- failure
	}
	n.promotion = nil
}

// join takes one step of this node's own plan.
func (n *Node) join(ctx context.Context, v *view) error {
	dead, me := v.byID(v.plan.Replace), v.byPeerURL(n.Member.PeerURL)
	var failure error
	switch {
	case dead == nil && me != nil && !me.IsLearner:
		// The member learns of its promotion a moment after the leader.
		if m := n.running.Load(); m != nil && !m.Votes() {
			return nil
		}
		n.conclude(nil)
		_, err := n.setPlan(ctx, v, nil)
		return err
	case time.Now().After(n.promotion.deadline):
		failure = errors.Join(errors.New("it took too long"), n.promotion.obstacle)
	case n.broken:
		failure = errors.New("this node's member failed")
	case dead != nil && !dead.IsLearner && len(n.down(ctx, v, []*pb.Member{dead})) == 0:
		failure = fmt.Errorf("%q has come back", label(dead))
	case dead == nil && len(v.voters()) >= v.plan.Voters:
		failure = errors.New("the seat has been filled")
	}

	// This write is the fence for the step, and shows others that the node lives.
	p := v.plan
	if failure != nil {
		p.Phase = undoing
	}
	if held, err := n.setPlan(ctx, v, &p); !held {
		return err
	}
	if failure != nil {
		n.conclude(failure)
		return n.undo(ctx, v)
	}
	n.promotion.obstacle = advise(n.joinStep(ctx, v, dead, me))
	return n.promotion.obstacle
}

func (n *Node) joinStep(ctx context.Context, v *view, dead, me *pb.Member) (err error) {
	brief, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	switch {
	case dead != nil:
		n.log.Info("removing a dead member", zap.String("name", label(dead)))
		_, err = n.membership().MemberRemove(brief, &pb.MemberRemoveRequest{ID: dead.ID})
	case me == nil:
		_, err = n.membership().MemberAdd(brief, &pb.MemberAddRequest{PeerURLs: []string{n.Member.PeerURL}, IsLearner: true})
	case n.running.Load() != nil:
		if !n.promotion.catchingUp {
			n.promotion.catchingUp, n.promotion.deadline = true, time.Now().Add(catchUpTimeout)
		}
		// A learner that has not published its URLs has not applied the log yet.
		if len(me.ClientURLs) > 0 {
			_, err = n.membership().MemberPromote(brief, &pb.MemberPromoteRequest{ID: me.ID})
		}
	case !n.dir.HasData():
		err = n.start(ctx, v.joining(me, n.Member.Name))
	}
	return err
}

// undo takes one step back. A voter that was removed cannot be put back, so its
// seat is marked vacant.
func (n *Node) undo(ctx context.Context, v *view) error {
	if learner := v.byPeerURL(v.plan.PeerURL); learner != nil && learner.IsLearner {
		brief, cancel := context.WithTimeout(ctx, stepTimeout)
		defer cancel()
		n.log.Info("removing the learner of a promotion that did not finish", zap.String("name", v.plan.Name))
		_, err := n.membership().MemberRemove(brief, &pb.MemberRemoveRequest{ID: learner.ID})
		return advise(err)
	}
	var rest *plan
	if v.plan.Refill && len(v.voters()) < v.plan.Voters {
		rest = &plan{Phase: vacant, Voters: v.plan.Voters}
	}
	_, err := n.setPlan(ctx, v, rest)
	return err
}
