package tokens

import (
	"context"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// checkInterval is between two comparisons, and retryInterval is used instead
	// while logins are held up for want of a verdict.
	checkInterval = time.Second
	retryInterval = 250 * time.Millisecond
	// silenceAfter is how long a member may have a leader and no verdict before the
	// log says so.
	silenceAfter = 5 * time.Second
)

// A Guard compares a node's member with its cluster, and sets its gate to match.
// It goes on while the member is stopped, to tell when it is needed again.
type Guard struct {
	rank Rank
	log  *zap.Logger
	// watched tells Run of a new gate.
	watched wake.Bell

	mu    sync.Mutex
	reach Reach
	// gate is that of the member's latest run, or nil. verdict is about its signer.
	gate    *Gate
	verdict verdict

	// The rest belongs to Run.
	survey *survey
	// silentSince is when the member last had a verdict, or no need of one.
	silentSince time.Time
	toldSilence bool
}

// NewGuard returns a Guard that does nothing until Run.
func NewGuard(rank Rank, log *zap.Logger) *Guard {
	return &Guard{rank: rank, log: log, watched: wake.NewBell(), survey: newSurvey(Signer{}, 0), silentSince: time.Now()}
}

// Configure applies to the next comparison.
func (g *Guard) Configure(reach Reach) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.reach = reach
}

// Watch takes the gate of a member that has just started, or nil once the node has
// no member. A refusal stands if the member's tokens are as they were.
func (g *Guard) Watch(gate *Gate) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if gate != nil && g.gate != nil && gate.signer.equal(g.gate.signer) {
		g.verdict = verdict{refusal: g.verdict.refusal}
	} else {
		g.verdict = verdict{}
	}
	if g.gate = gate; gate != nil {
		gate.set(g.rank, g.verdict)
	}
	g.watched.Ring()
}

// Refusal says how the member's tokens differ from its cluster's, or is nil.
func (g *Guard) Refusal() error {
	_, v := g.current()
	return v.refusal
}

// Spare reports whether the member is refused, and the cluster can do without it.
func (g *Guard) Spare() bool {
	_, v := g.current()
	return v.spare
}

// Curable reports whether the member is refused, and a start with these options
// would give it other tokens.
func (g *Guard) Curable(options Options) bool {
	gate, v := g.current()
	if v.refusal == nil {
		return false
	}
	signer, err := options.Load()
	return err == nil && !signer.equal(gate.signer)
}

func (g *Guard) current() (*Gate, verdict) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.gate, g.verdict
}

// Run compares until ctx ends.
func (g *Guard) Run(ctx context.Context) {
	defer func() { g.survey.close() }()
	for {
		wait := checkInterval
		var urgent wake.Bell
		if gate, _ := g.current(); gate == nil {
			g.survey.close()
		} else if settled := g.check(ctx, gate); !settled {
			wait = retryInterval
		} else {
			urgent = gate.urgent
		}
		select {
		case <-ctx.Done():
			return
		case <-g.watched:
		case <-urgent:
		case <-time.After(wait):
		}
	}
}

// check makes one comparison, and reports false if it has to be tried again soon.
func (g *Guard) check(ctx context.Context, gate *Gate) (settled bool) {
	server := gate.attached()
	self := uint64(server.MemberID())
	if !g.survey.signer.equal(gate.signer) || g.survey.self != self {
		g.survey.close()
		g.survey = newSurvey(gate.signer, self)
	}
	// A member that has stopped still has these, as it last knew them.
	authOn, voters := server.AuthStore().IsAuthEnabled(), votersOf(server)
	var v verdict
	if authOn {
		v = g.compare(ctx, voters)
	}
	if ctx.Err() == nil {
		g.publish(gate, v)
	}
	settled = !authOn || v.reached() || gate.signer.simple()
	g.noteSilence(!settled && server.Leader() != 0)
	return settled
}

func (g *Guard) compare(ctx context.Context, voters []*pb.Member) verdict {
	s := g.survey
	others := slices.DeleteFunc(slices.Clone(voters), func(m *pb.Member) bool { return m.ID == s.self })
	g.mu.Lock()
	reach := g.reach
	g.mu.Unlock()
	s.refresh(ctx, reach, others)

	answers, votes := s.answers(), len(others) < len(voters)
	if len(answers) == 0 {
		// The only voter is its own cluster.
		return verdict{agrees: votes && len(others) == 0}
	}
	if votes {
		answers = append(answers, answer{id: s.self, rank: g.rank, same: true, simple: s.signer.simple()})
	}
	if refusal := judge(s.signer, answers); refusal != nil {
		return verdict{refusal: refusal, spare: s.servingOtherwise() > len(voters)/2}
	}
	return verdict{agrees: true}
}

func votersOf(server *etcdserver.EtcdServer) (voters []*pb.Member) {
	for _, m := range server.Cluster().Members() {
		if !m.IsLearner {
			voters = append(voters, &pb.Member{ID: uint64(m.ID), Name: m.Name, ClientURLs: m.ClientURLs})
		}
	}
	return voters
}

// publish drops a verdict on a run of the member that is no longer the latest.
func (g *Guard) publish(gate *Gate, v verdict) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.gate != gate {
		return
	}
	switch was := g.verdict.refusal; {
	case v.refusal != nil && (was == nil || was.Error() != v.refusal.Error()):
		g.log.Error("refusing to host a member whose tokens differ from its cluster's", zap.Error(v.refusal))
	case v.refusal == nil && was != nil:
		g.log.Info("the member's tokens no longer stand in its way")
	}
	g.verdict = v
	gate.set(g.rank, v)
}

// noteSilence logs, once, that logins have been held up for a while.
func (g *Guard) noteSilence(silent bool) {
	if !silent {
		g.silentSince, g.toldSilence = time.Now(), false
	} else if !g.toldSilence && time.Since(g.silentSince) >= silenceAfter {
		g.toldSilence = true
		g.log.Warn(errNotCompared.Error(), zap.Error(g.survey.failure()))
	}
}
