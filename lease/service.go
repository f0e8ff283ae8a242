// Package lease multiplexes keep-alives onto a few streams to etcd and, in strict
// mode, keeps lease deadlines that a change of etcd's leader does not restart.
//
// Its methods are for this module's own packages.
package lease

import (
	"context"
	"crypto/rand"
	"os"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// ledgerTimeout bounds what strict mode adds to a call of the Lease service.
	ledgerTimeout = 5 * time.Second
	// A fault is met once for each lease, so each message is logged at most
	// logBurst times in a logPeriod.
	logBurst  = 5
	logPeriod = 10 * time.Second
)

// A Service is one cluster's leases, as far as they pass through this proxy.
type Service struct {
	mirror *mirror.Mirror
	log    *zap.Logger
	pool   *pool
	census census

	strict        atomic.Bool
	ledger        etcdLedger
	keeper        *keeper
	confirmations confirmationQueue
	// sweepNow asks for a look at the owner keys.
	sweepNow wake.Bell
}

// New returns a Service that leaves deadlines to etcd.
func New(up *upstream.Upstream, mirror *mirror.Mirror, log *zap.Logger) *Service {
	host, _ := os.Hostname()
	log = log.WithOptions(zap.WrapCore(func(core zapcore.Core) zapcore.Core {
		return zapcore.NewSamplerWithOptions(core, logPeriod, logBurst, 0)
	}))
	s := &Service{mirror: mirror, log: log, pool: newPool(up), sweepNow: wake.NewBell()}
	s.ledger = etcdLedger{up: up, mirror: mirror, owner: host + "/" + rand.Text()[:8]}
	s.keeper = &keeper{ledger: s.ledger, log: log}
	return s
}

// SetStrict turns strict mode on or off. Deadlines do not outlast a time in
// which renewals were not tracked.
func (s *Service) SetStrict(strict bool) {
	if s.strict.Load() != strict {
		s.keeper.table.clear()
		s.strict.Store(strict)
		s.sweepNow.Ring()
	}
}

// Run expires leases, and tidies up, until ctx ends.
func (s *Service) Run(ctx context.Context) {
	defer s.pool.close()
	contain.Together(ctx, func(ctx context.Context) { s.keeper.run(ctx, s.strict.Load) }, s.pool.openShortcuts, s.keepSweeping)
}

func (s *Service) keepSweeping(ctx context.Context) {
	sweeper := sweeper{ledger: s.ledger, table: &s.keeper.table, log: s.log}
	for wait := sweepInterval; s.sweepNow.Wait(ctx, wait); {
		s.countHoldings()
		wait = sweepInterval
		if s.strict.Load() {
			wait = sweeper.sweep(ctx)
		}
	}
}

// Granted must be told of a grant before its client is. chosen is whether the
// client chose the ID: then the lease is left to etcd, since an ID that can be
// used again could be revoked for its predecessor.
func (s *Service) Granted(ctx context.Context, client account.Name, resp *pb.LeaseGrantResponse, chosen bool) error {
	s.census.note(resp.ID, resp.TTL, client)
	if !s.strict.Load() {
		return nil
	}
	ctx, cancel := wake.Briefly(ctx, ledgerTimeout)
	defer cancel()
	if chosen {
		return unavailable(s.keeper.disown(ctx, resp.ID))
	}
	if err := s.keeper.granted(ctx, resp.ID, time.Duration(resp.TTL)*time.Second, resp.Header.GetRaftTerm()); err != nil {
		s.log.Error("a new lease is left to etcd, as its owner key could not be written", zap.Error(err))
	}
	return nil
}

// Revoked is told of a lease that a client has revoked.
func (s *Service) Revoked(id int64) {
	if s.census.note(id, 0, ""); s.strict.Load() {
		s.keeper.table.inspect(id)
	}
}

// Correct puts the time that a lease really has left into etcd's answer.
func (s *Service) Correct(ctx context.Context, resp *pb.LeaseTimeToLiveResponse) error {
	if !s.strict.Load() || resp.TTL <= 0 {
		return nil
	}
	ctx, cancel := wake.Briefly(ctx, ledgerTimeout)
	defer cancel()
	var err error
	resp.TTL, err = s.keeper.remaining(ctx, resp.ID, resp.TTL)
	return unavailable(err)
}

func unavailable(err error) error {
	if err == nil {
		return nil
	}
	return status.Errorf(codes.Unavailable, "etcd_proxy: cannot reach the lease's owner key: %s", status.Convert(err).Message())
}

// Stats is a Service's state at one moment.
type Stats struct {
	// Leases counts those granted or renewed here within their TTL.
	Leases int64
	// Owned counts strict deadlines, and Backlog those that have passed.
	Owned, Backlog  int64
	UpstreamStreams int64
	// Revoked and Takeovers count since the start.
	Revoked, Takeovers int64
}

// Stats returns the current state.
func (s *Service) Stats() Stats {
	stats := Stats{
		Leases: s.countHoldings(), UpstreamStreams: s.pool.streams.Load(),
		Revoked: s.keeper.revoked.Load(), Takeovers: s.keeper.takeovers.Load(),
	}
	stats.Owned, stats.Backlog = s.keeper.table.count()
	return stats
}
