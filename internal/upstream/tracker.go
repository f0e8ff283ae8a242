package upstream

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.uber.org/zap"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	probeInterval = time.Second
	probeTimeout  = 2 * time.Second
	// probeGap is the least time between probes, however many callers ask.
	probeGap = 50 * time.Millisecond
	// retryInterval is the time between probes while no member is healthy.
	retryInterval = 200 * time.Millisecond
	// leaderGrace is etcd's own patience: three default election timeouts.
	leaderGrace = 3 * time.Second
)

// A tracker is the state that only Run touches.
type tracker struct {
	*Upstream
	cfg     *Config
	known   map[Endpoint]*member
	retired []*member

	nextSync     time.Time
	failingSince time.Time
}

// Run keeps a healthy member current until ctx ends.
func (u *Upstream) Run(ctx context.Context) {
	t := tracker{Upstream: u, known: map[Endpoint]*member{}}
	defer t.close()
	for {
		if cfg := u.wanted.Load(); cfg != t.cfg {
			t.reset(cfg)
			u.applied.Store(cfg)
		}
		interval := retryInterval
		if err := t.check(ctx); ctx.Err() != nil {
			return
		} else if t.report(err); err == nil {
			interval = probeInterval
			t.sync(ctx)
		}
		if !wake.Sleep(ctx, probeGap) || !u.recheck.Wait(ctx, interval-probeGap) {
			return
		}
	}
}

func (t *tracker) close() {
	t.reset(&Config{})
	for _, m := range t.retired {
		m.close()
	}
}

func (t *tracker) reset(cfg *Config) {
	// The given endpoints may be long gone, so what was learned from them lasts
	// as long as they do. Other endpoints may mean another cluster.
	sameCluster := t.cfg != nil && cfg.MemberSync != 0 && slices.Equal(t.cfg.Endpoints, cfg.Endpoints)
	t.cfg, t.nextSync = cfg, time.Time{}
	var learned []Endpoint
	for e, m := range t.known {
		if m.learned && sameCluster {
			learned = append(learned, e)
		}
		t.forget(e)
	}
	for _, e := range cfg.Endpoints {
		t.learn(e, false)
	}
	for _, e := range learned {
		t.learn(e, true)
	}
}

func (t *tracker) learn(e Endpoint, fromList bool) {
	if t.known[e] != nil {
		return
	}
	m, err := newMember(e, *t.cfg, t.id)
	if err != nil {
		t.log.Error("cannot use an endpoint", zap.Stringer("endpoint", e), zap.Error(err))
		return
	}
	m.learned = fromList
	t.known[e] = m
}

func (t *tracker) forget(e Endpoint) {
	m := t.known[e]
	delete(t.known, e)
	if link := t.link.Load(); link != nil && link.member == m {
		t.link.Store(nil)
		link.end()
	}
	m.retire()
	t.retired = slices.DeleteFunc(append(t.retired, m), func(m *member) bool {
		m.mu.Lock()
		defer m.mu.Unlock()
		return m.calls == 0
	})
}

// A verdict is the outcome of one probe.
type verdict struct {
	member *member
	// header is nil if the proxy's credential was refused.
	header *pb.ResponseHeader
	// err is nil if the member has a leader and a quorum behind it.
	err error
}

// probe makes a linearizable read. etcd checks the credential after it has
// heard from a quorum, so a refusal is as good as an answer.
func probe(ctx context.Context, m *member) verdict {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	resp, err := pb.NewKVClient(m.own).Range(ctx, &pb.RangeRequest{Key: []byte(keyspace.Lowest), CountOnly: true})
	if Denied(err) {
		err = nil
	}
	return verdict{m, resp.GetHeader(), err}
}

// check probes the current member, and all of them if that one fails.
func (t *tracker) check(ctx context.Context) error {
	if link := t.link.Load(); link != nil {
		if v := probe(ctx, link.member); t.admissible(v) == nil {
			t.use(v)
			return nil
		}
	}
	if len(t.known) == 0 {
		return errors.New("no endpoint is known yet")
	}

	ctx, cancel := context.WithCancel(ctx)
	var probes sync.WaitGroup
	defer probes.Wait()
	defer cancel()
	verdicts := make(chan verdict, len(t.known))
	for _, m := range t.known {
		probes.Go(func() { verdicts <- probe(ctx, m) })
	}

	var stranger *verdict
	var leaderless []*member
	var fault error
	for range len(t.known) {
		v := <-verdicts
		err := t.admissible(v)
		switch {
		case err == nil && !t.foreign(v):
			t.use(v)
			return nil
		case err == nil:
			stranger = &v
		case Is(err, rpctypes.ErrGRPCNoLeader):
			leaderless = append(leaderless, v.member)
		default:
			fault = fmt.Errorf("no member answers; %s: %s", v.member.endpoint, status.Convert(err).Message())
		}
	}
	switch {
	case len(leaderless) > 0:
		// Such a member still answers serializable reads, and says who may watch.
		if link := t.link.Load(); link == nil || !slices.Contains(leaderless, link.member) {
			t.use(verdict{member: leaderless[0]})
		}
		return rpctypes.ErrNoLeader
	case stranger != nil:
		t.use(*stranger)
		return nil
	}
	return fault
}

func (t *tracker) foreign(v verdict) bool {
	cluster := t.Origin().Cluster
	return cluster != 0 && v.header != nil && v.header.ClusterId != cluster
}

// admissible lets only a configured endpoint lead to another cluster. An
// advertised URL such as localhost:2379 may well be somebody else's.
func (t *tracker) admissible(v verdict) error {
	if v.err == nil && v.member.learned && t.foreign(v) {
		return errors.New("it belongs to another cluster")
	}
	return v.err
}

func (t *tracker) use(v verdict) {
	if t.foreign(v) {
		t.nextSync = time.Time{}
	}
	if h := v.header; h != nil {
		t.origin.Store(&Origin{h.ClusterId, h.MemberId, h.RaftTerm})
	}
	old := t.link.Load()
	if old != nil && old.member == v.member {
		return
	}
	link := &Link{member: v.member}
	link.ctx, link.end = context.WithCancel(context.Background())
	v.member.callers.Connect()
	t.link.Store(link)
	if old != nil {
		old.end()
	}
	t.changed.Broadcast()
	t.log.Info("using a member", zap.Stringer("endpoint", v.member.endpoint))
}

func (t *tracker) report(fault error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.fault = fault
	switch {
	case fault == nil:
		if !t.failingSince.IsZero() {
			t.log.Info("the cluster answers")
		}
		t.failingSince = time.Time{}
		if t.leader.Err() != nil {
			t.leader, t.loseLeader = context.WithCancel(context.Background())
		}
	case t.failingSince.IsZero():
		t.failingSince = time.Now()
		t.log.Warn("the cluster does not answer", zap.Error(fault))
	case time.Since(t.failingSince) >= leaderGrace:
		t.loseLeader()
	}
}

// sync reads the member list when that is due. With MemberSync off the list is
// still read, for the status, but its URLs are not used.
func (t *tracker) sync(ctx context.Context) {
	if !t.resync.Swap(false) && time.Now().Before(t.nextSync) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	link := t.link.Load()
	resp, err := pb.NewClusterClient(link.Own()).MemberList(ctx, &pb.MemberListRequest{})
	if err != nil {
		t.log.Debug("cannot read the member list", zap.Error(err))
		return
	}
	t.members.Store(&resp.Members)
	if t.cfg.MemberSync == 0 {
		t.nextSync = time.Now().Add(DefaultMemberSync)
		return
	}
	t.nextSync = time.Now().Add(t.cfg.MemberSync)

	var listed []Endpoint
	for _, m := range resp.Members {
		if len(m.ClientURLs) == 0 || m.IsLearner {
			// It is joining, and may be the only one left by the next sync.
			t.nextSync = time.Now().Add(min(probeInterval, t.cfg.MemberSync))
		}
		for _, url := range m.ClientURLs {
			// A list must not be able to move the password off TLS.
			if e, err := ParseEndpoint(url, false); err == nil && (e.TLS || !link.Endpoint().TLS) {
				listed = append(listed, e)
				t.learn(e, true)
			}
		}
	}
	for e, m := range t.known {
		if m.learned && !slices.Contains(listed, e) {
			t.forget(e)
		}
	}
}

// DefaultMemberSync is the usual value of Config.MemberSync.
const DefaultMemberSync = 30 * time.Second
