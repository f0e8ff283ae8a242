package lease

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	tick = 50 * time.Millisecond
	// idleTick is the tick while strict mode is off. It is below longPause and outageGrace.
	idleTick = 500 * time.Millisecond
	// outageGrace follows an outage of etcd or a pause of this process. Holders
	// that have been trying, here or elsewhere, get through before anything expires.
	outageGrace = 800 * time.Millisecond
	// longPause is the gap between ticks that counts as a pause.
	longPause = time.Second
	// etcdSlack is how long etcd may take to expire a lease by itself.
	etcdSlack = time.Second
	// revokeRate is how many leases are looked at in a second. It is etcd's own limit on revoking.
	revokeRate = 1000
	// revokeWorkers is how many leases may be under way. Each takes two reads and two
	// writes in turn, so this keeps up the rate until a write takes a quarter of a second.
	revokeWorkers = revokeRate
	// deniedDelay is between tries at a lease that etcd will not let the proxy end.
	deniedDelay = 10 * time.Second
	// stepTimeout is for a slow cluster. A call on a lost member ends sooner by itself.
	stepTimeout = 10 * time.Second
)

// errFull is what a swap returns while etcd takes no more writes.
var errFull = errors.New("etcd is out of space; compact, defragment and disarm its alarm")

// A record is a lease's owner key. rev is 0 if there is none.
type record struct {
	rev int64
	// expired says that the lease is being revoked. The key then goes with the lease.
	expired bool
	// term is the raft term in which it was read.
	term uint64
}

// A ledger is what the protocol needs of etcd. A call that fails may still take
// effect, at any later time.
type ledger interface {
	// read is linearizable.
	read(ctx context.Context, id int64) (record, error)
	// swap writes the owner key if it is at rev, and returns its new revision. It
	// returns 0 if the key is not.
	swap(ctx context.Context, id, rev int64, expired bool) (int64, error)
	// remove deletes the owner key if it is at rev.
	remove(ctx context.Context, id, rev int64) error
	// countdown asks etcd how long a lease has left.
	countdown(ctx context.Context, id int64) (reading, error)
	// revoke succeeds if the lease is already gone.
	revoke(ctx context.Context, id int64) error
	// reachable reports whether the cluster answered when it was last tried.
	reachable() bool
}

// A keeper is one proxy's part in the ownership protocol.
//
// A lease is revoked only after its owner key has been swapped to "expired" from
// the revision that the swapper wrote, a full TTL after the swapper's last
// acknowledgement. Every acknowledgement follows either a write of the key, or a
// linearizable read that found it at this proxy's revision. So each one was asked
// for before the present owner's countdown began, or has restarted it.
type keeper struct {
	ledger ledger
	table  table
	log    *zap.Logger

	revoked, takeovers atomic.Int64
}

// granted takes on a new lease.
func (k *keeper) granted(ctx context.Context, id int64, ttl time.Duration, term uint64) error {
	rev, err := k.ledger.swap(ctx, id, 0, false)
	if rev != 0 {
		k.table.own(id, rev, ttl, term)
	}
	return err
}

// confirm reports whether a renewal that etcd has made may be acknowledged. It
// tries until it knows, or ctx ends.
func (k *keeper) confirm(ctx context.Context, id int64, ttl time.Duration, term uint64) (alive bool, err error) {
	for retry := wake.NewBackoff(minRetry, maxRetry); ; {
		step, cancel := context.WithTimeout(ctx, stepTimeout)
		alive, known, err := k.tryConfirm(step, id, ttl, term)
		cancel()
		switch {
		case known:
			return alive, nil
		case errors.Is(err, upstream.ErrCredential):
			k.log.Error("cannot take over a lease", zap.Error(err))
			return false, status.Errorf(codes.Unavailable, "etcd_proxy: %v", err)
		case errors.Is(err, upstream.ErrStopped):
			return false, upstream.ErrUnreachable
		case err != nil && !retry.Sleep(ctx):
			return false, context.Cause(ctx)
		}
	}
}

func (k *keeper) tryConfirm(ctx context.Context, id int64, ttl time.Duration, term uint64) (alive, known bool, err error) {
	rec, err := k.ledger.read(ctx, id)
	switch {
	case err != nil:
		return false, false, err
	case rec.expired:
		k.table.inspect(id)
		return false, true, nil
	case rec.rev == 0:
		// Either the lease is left to etcd, or it has been revoked, and its key
		// removed, since the renewal.
		r, err := k.ledger.countdown(ctx, id)
		return r.alive(), err == nil, err
	case k.table.extend(id, rec.rev, ttl, term):
		return true, true, nil
	}
	rev, err := k.ledger.swap(ctx, id, rec.rev, false)
	if errors.Is(err, errFull) {
		// A full etcd still renews and deletes. Removing the key fences its owner as
		// a swap would, and leaves the lease to etcd.
		return false, false, k.ledger.remove(ctx, id, rec.rev)
	}
	if rev == 0 {
		return false, false, err
	}
	k.takeovers.Add(1)
	k.table.own(id, rev, ttl, term)
	return true, true, nil
}

// disown removes the key that an earlier lease with the same ID has left.
func (k *keeper) disown(ctx context.Context, id int64) error {
	rec, err := k.ledger.read(ctx, id)
	if err != nil || rec.rev == 0 {
		return err
	}
	return k.ledger.remove(ctx, id, rec.rev)
}

// remaining corrects etcd's time to live for a lease.
func (k *keeper) remaining(ctx context.Context, id, etcds int64) (int64, error) {
	rec, err := k.ledger.read(ctx, id)
	switch {
	case err != nil || rec.expired:
		return 0, err
	case rec.rev != 0:
		return k.table.remaining(id, rec.rev, rec.term, etcds), nil
	}
	// The key of a lease that etcd saw alive may have gone with it since.
	if r, err := k.ledger.countdown(ctx, id); !r.alive() {
		return 0, err
	}
	return etcds, nil
}

// run looks at each lease once its renewal is overdue, while enabled, until ctx ends.
func (k *keeper) run(ctx context.Context, enabled func() bool) {
	var workers errgroup.Group
	workers.SetLimit(revokeWorkers)
	defer func() { _ = workers.Wait() }()
	limiter := rate.NewLimiter(revokeRate, int(revokeRate*tick/time.Second))
	var troubleAt atomic.Pointer[time.Time]
	trouble := func() { troubleAt.Store(new(time.Now())) }
	calm := func() bool { return time.Since(*troubleAt.Load()) >= outageGrace }
	pause := func() time.Duration {
		if enabled() {
			return tick
		}
		return idleTick
	}

	trouble()
	for last := time.Now(); wake.Sleep(ctx, pause()); last = time.Now() {
		if time.Since(last) > longPause || !k.ledger.reachable() || !enabled() {
			trouble()
		}
		for calm() && limiter.Tokens() >= 1 {
			e, seen := k.table.overdue()
			if e == nil {
				break
			}
			limiter.Reserve()
			workers.Go(contain.Func(func() error {
				step, cancel := context.WithTimeout(ctx, stepTimeout)
				defer cancel()
				again, err := k.look(step, e, seen, calm)
				if errors.Is(err, upstream.ErrCredential) || errors.Is(err, errFull) {
					k.log.Error("cannot end a lease, which is left to etcd meanwhile", zap.Error(err))
					again = deniedDelay
				} else if err != nil {
					trouble()
					again = tick
				}
				k.table.release(e, seen, again)
				return nil
			}))
		}
	}
}

// look deals with a lease whose renewal is overdue, and returns when to look again. With 0,
// this proxy is done with it.
func (k *keeper) look(ctx context.Context, e *entry, seen claim, calm func() bool) (again time.Duration, err error) {
	r, err := k.ledger.countdown(ctx, e.id)
	if err != nil {
		return 0, err
	}
	rec, err := k.ledger.read(ctx, e.id)
	switch {
	case err != nil || rec.rev == 0:
		return 0, err
	case !r.alive():
		return 0, k.ledger.remove(ctx, e.id, rec.rev)
	case rec.expired:
		return 0, k.finish(ctx, e.id)
	case rec.rev != seen.rev:
		return 0, nil // It is another proxy's now.
	case r.ttl != seen.ttl:
		return 0, nil // It is a later lease, whose client has asked for the same ID.
	case rec.term != r.term:
		return tick, nil // Either leader may have given the reading.
	}

	next, renewedElsewhere := k.table.note(e, seen, r)
	switch {
	case renewedElsewhere:
		return 0, nil
	case !next.IsZero():
		return max(tick, time.Until(next)), nil
	case rec.term == seen.term:
		// etcd's countdown was never restarted, so etcd is on time. One more look removes the key.
		if ended := seen.deadline.Add(etcdSlack); r.asked.Before(ended) {
			return max(tick, time.Until(ended)), nil
		}
		return 0, nil
	case time.Since(r.asked) > longPause:
		return outageGrace, nil // The reads themselves sat out an election.
	case !calm() || !k.table.fence(e, seen):
		return tick, nil
	}
	if rev, err := k.ledger.swap(ctx, e.id, seen.rev, true); rev == 0 {
		return tick, err
	}
	return 0, k.finish(ctx, e.id)
}

// finish ends a lease whose key says "expired".
func (k *keeper) finish(ctx context.Context, id int64) error {
	err := k.ledger.revoke(ctx, id)
	if err == nil {
		k.revoked.Add(1)
	}
	return err
}
