package standby

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const (
	// joinTimeout bounds a promotion until a leader has reached its learner,
	// and catchUpTimeout from then on. After either it is undone.
	joinTimeout    = time.Minute
	catchUpTimeout = 30 * time.Minute
	// fenceTimeout is well below abandonAfter.
	fenceTimeout = 2 * stepTimeout
)

// A promotion is what only its own node knows of a plan.
type promotion struct {
	deadline   time.Time
	catchingUp bool
	// obstacle is why the last step failed.
	obstacle error
	waiting  []request
}

func newPromotion() *promotion { return &promotion{deadline: time.Now().Add(joinTimeout)} }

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
	switch me := v.byPeerURL(n.Member.PeerURL); {
	case n.promotion == nil:
	case me != nil && me.IsLearner:
		// It may have been added after the plan was undone, and would then block
		// every later promotion.
		return n.remove(ctx, me)
	case me != nil && me.ID == n.dir.State.MemberID && n.dir.HasData():
		n.conclude(nil)
	default:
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
	for _, r := range n.promotion.waiting {
		r.done <- failure
	}
	n.promotion = nil
}

// join takes one step of this node's own plan.
func (n *Node) join(ctx context.Context, v *view) error {
	dead, me := v.byID(v.plan.Replace), v.byPeerURL(n.Member.PeerURL)
	var failure error
	switch {
	case dead == nil && me != nil && !me.IsLearner:
		if n.reportsLearner() && time.Now().Before(n.promotion.deadline) {
			return nil
		}
		// The plan goes first, so that whoever is told may ask for the next one.
		closed, err := n.closePlan(ctx, v)
		if closed {
			n.conclude(nil)
		}
		return err
	case time.Now().After(n.promotion.deadline):
		if failure = errors.New("it took too long"); n.promotion.obstacle != nil {
			failure = fmt.Errorf("%w: %w", failure, n.promotion.obstacle)
		}
	case n.broken:
		failure = errors.New("this node's member failed")
	case dead != nil && !dead.IsLearner && len(n.down(ctx, v, []*pb.Member{dead})) == 0:
		failure = fmt.Errorf("%q has come back", label(dead))
	case dead == nil && len(v.voters()) >= v.plan.Voters:
		failure = errors.New("the seat has been filled")
	}

	// This write is the fence for the step, and shows others that the node lives.
	// The step shares its deadline, which comes before anyone may undo the plan.
	fenced, cancel := context.WithTimeout(ctx, fenceTimeout)
	defer cancel()
	p := v.plan
	if failure != nil {
		p.Phase = undoing
	}
	if held, err := n.setPlan(fenced, v, &p); !held {
		return err
	}
	if failure != nil {
		n.conclude(failure)
		return n.undo(ctx, v)
	}
	var err error
	switch {
	case dead != nil:
		err = n.remove(fenced, dead)
	case me == nil:
		_, err = n.membership().MemberAdd(fenced, &pb.MemberAddRequest{PeerURLs: []string{n.Member.PeerURL}, IsLearner: true})
		if err == nil {
			n.log.Info("joining as a learner")
		}
	case n.running.Load() != nil:
		err = n.claimVote(fenced, v, me)
	case !n.dir.HasData():
		err = n.startLearner(ctx, v, me)
	}
	n.promotion.obstacle = advise(err)
	return n.promotion.obstacle
}

// reportsLearner is whether the node's status still calls it a learner. Both its
// member and its proxy learn of a promotion a moment after the leader.
func (n *Node) reportsLearner() bool {
	return n.Role() == "learner" || slices.ContainsFunc(n.Upstream.Members(), func(m *pb.Member) bool {
		return m.IsLearner && m.ID == n.dir.State.MemberID
	})
}

func (n *Node) remove(ctx context.Context, m *pb.Member) error {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	n.log.Info("removing a member", zap.String("name", label(m)), zap.Bool("learner", m.IsLearner))
	_, err := n.membership().MemberRemove(ctx, &pb.MemberRemoveRequest{ID: m.ID})
	return advise(err)
}

// startLearner keeps the plan alive meanwhile: etcd asks every member for its
// version, and one that is frozen takes longer than abandonAfter.
func (n *Node) startLearner(ctx context.Context, v *view, me *pb.Member) error {
	how := v.joining(me, n.Member.Name)
	started := make(chan error, 1)
	contain.Go(func() { started <- contain.Do(func() error { return n.start(ctx, how) }) })
	for {
		select {
		case err := <-started:
			return err
		case <-time.After(idleInterval):
			// The next step's fence finds out if this failed.
			p := v.plan
			_, _ = n.setPlan(ctx, v, &p)
		}
	}
}

// claimVote asks for the learner's promotion, which etcd grants once it has
// caught up.
func (n *Node) claimVote(ctx context.Context, v *view, me *pb.Member) error {
	m := n.running.Load()
	// A learner that no leader has reached has nothing to catch up with.
	if !n.promotion.catchingUp && m.Leader() != 0 {
		n.promotion.catchingUp, n.promotion.deadline = true, time.Now().Add(catchUpTimeout)
	}
	if len(me.ClientURLs) == 0 {
		return errors.New("the learner has not caught up; the voters must be able to reach its peer_url")
	}
	// A follower does not pass a certificate's name on to the leader, nor in etcd
	// 3.6.5 a token.
	conn := n.Upstream.Own()
	if n.Upstream.AskAuth(ctx) != upstream.AuthOff {
		if leader, err := n.Upstream.Visit(ctx, v.byID(m.Leader())); err == nil {
			defer leader.Close()
			conn = leader.Own()
		}
	}
	_, err := pb.NewClusterClient(conn).MemberPromote(ctx, &pb.MemberPromoteRequest{ID: me.ID})
	return err
}

// undo takes one step back. A voter that was removed cannot be put back.
func (n *Node) undo(ctx context.Context, v *view) error {
	if learner := v.byPeerURL(v.plan.PeerURL); learner != nil && learner.IsLearner {
		return n.remove(ctx, learner)
	}
	_, err := n.closePlan(ctx, v)
	return err
}

// closePlan ends a plan, leaving word of any seat that is still empty.
func (n *Node) closePlan(ctx context.Context, v *view) (bool, error) {
	if len(v.voters()) < v.plan.Seats {
		return n.setPlan(ctx, v, &plan{Phase: vacant, Seats: v.plan.Seats})
	}
	return n.setPlan(ctx, v, nil)
}
