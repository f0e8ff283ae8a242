package lease

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const (
	sweepInterval = 30 * time.Second
	// sweepPage is how many owner keys one sweep checks, and sweepWorkers how many at once.
	sweepPage    = 1000
	sweepWorkers = 32
)

// A sweeper finds the owner keys whose owners have died: those of leases that are gone, and those
// marked as expired. It asks etcd about each lease by itself, since etcd lists leases only to a
// user that may read all of their keys.
type sweeper struct {
	ledger etcdLedger
	table  *table
	log    *zap.Logger
	// next is the key at which the next page starts, or nil for the first.
	next []byte
}

// sweep checks one page of keys, and returns how long to wait before the next.
func (s *sweeper) sweep(ctx context.Context) time.Duration {
	page, cancel := context.WithTimeout(ctx, sweepInterval)
	defer cancel()
	leftovers, err := s.checkPage(page)
	switch {
	case errors.Is(err, upstream.ErrCredential):
		s.log.Error("cannot sweep up leftover owner keys", zap.Error(err))
		return sweepInterval
	case err != nil:
		return sweepInterval / 10 // etcd is away, which the log has said.
	case leftovers >= sweepPage/10:
		return sweepPage * time.Second / revokeRate
	}
	return sweepInterval
}

// checkPage hands the page's leftovers to the keeper, and counts them.
func (s *sweeper) checkPage(ctx context.Context) (int64, error) {
	key, end := keyspace.Prefix(OwnerPrefix)
	if s.next != nil {
		key = s.next
	}
	page, err := s.ledger.mirror.Read(ctx, &pb.RangeRequest{Key: key, RangeEnd: end, Limit: sweepPage})
	if err != nil {
		return 0, needs(err, ownerRights)
	}
	var leftovers atomic.Int64
	checks, ctx := errgroup.WithContext(ctx)
	checks.SetLimit(sweepWorkers)
	for _, kv := range page.Kvs {
		id, ok := leaseOf(kv)
		if !ok || s.table.dueSoon(id) {
			continue
		}
		checks.Go(contain.Func(func() error {
			r, err := s.ledger.countdown(ctx, id)
			if err == nil && (!r.alive() || expired(kv)) {
				leftovers.Add(1)
				s.table.inspect(id)
			}
			return err
		}))
	}
	if err := checks.Wait(); err != nil {
		return 0, err
	}
	s.next = nil
	if page.More {
		s.next = []byte(string(page.Kvs[len(page.Kvs)-1].Key) + "\x00")
	}
	return leftovers.Load(), nil
}

func leaseOf(kv *mvccpb.KeyValue) (int64, bool) {
	id, err := strconv.ParseUint(strings.TrimPrefix(string(kv.Key), OwnerPrefix), 16, 64)
	return int64(id), err == nil && string(kv.Key) == ownerKey(int64(id))
}
