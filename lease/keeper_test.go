package lease

import (
	"cmp"
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const schedules = 3000

// simulate runs one schedule: holders that wander between three proxies and are
// often late, while proxies pause and restart and etcd keeps changing its leader.
func simulate(t *testing.T, seed uint64, without fence) (violations []string, revoked, takeovers int64) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(seed)
		w.hostile, w.without = true, without
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		defer cancel()

		var proxies [3]atomic.Pointer[node]
		var all []*node
		restart := func(i int) {
			all = append(all, w.start(ctx))
			if old := proxies[i].Swap(all[len(all)-1]); old != nil {
				old.kill()
			}
		}
		for i := range proxies {
			restart(i)
		}
		pick := func() int { return int(w.upTo(time.Duration(len(proxies)))) }

		for id := range int64(4) {
			w.running.Go(func() {
				at, ttl := pick(), 2*time.Second
				wake.Sleep(ctx, w.upTo(8*time.Second))
				proxies[at].Load().grant(id, ttl)
				for wake.Sleep(ctx, w.upTo(ttl*3/2)) {
					if w.oneIn(3) {
						at = pick()
					}
					n, patience := proxies[at].Load(), w.upTo(4*time.Second)
					w.running.Go(func() { n.keepAlive(id, patience) })
				}
			})
		}
		for wake.Sleep(ctx, w.upTo(2*time.Second)) {
			switch n, pause := proxies[pick()].Load(), w.upTo(4*time.Second); {
			case w.oneIn(12):
				restart(pick())
			case w.oneIn(8):
				w.locked(func() { n.thawAt = time.Now().Add(pause) })
			case w.oneIn(8):
				w.elect(pause)
			default:
				w.elect(time.Millisecond)
			}
		}
		violations = w.settle()
		for _, n := range all {
			revoked, takeovers = revoked+n.keeper.revoked.Load(), takeovers+n.keeper.takeovers.Load()
		}
	})
	return violations, revoked, takeovers
}

func TestNoLeaseEndsSoonerThanATTLAfterItsLastAcknowledgement(t *testing.T) {
	t.Parallel()
	var revoked, takeovers int64
	count := int64(schedules)
	if testing.Short() {
		count /= 10
	}
	for seed := range uint64(count) {
		violations, r, o := simulate(t, seed, allFences)
		require.Empty(t, violations, "seed %d", seed)
		revoked, takeovers = revoked+r, takeovers+o
	}
	t.Logf("%d revocations and %d takeovers", revoked, takeovers)
	require.Greater(t, revoked, count/10, "the schedules hardly test revocation")
	require.Greater(t, takeovers, count, "the schedules hardly test hand-over")
}

func TestTheSimulationFailsWithoutEachFence(t *testing.T) {
	for _, f := range []fence{expiryCompare, takeoverCompare, readBarrier, sentSwap} {
		t.Run(string(f), func(t *testing.T) {
			t.Parallel()
			for seed := range uint64(10 * schedules) {
				if violations, _, _ := simulate(t, seed, f); len(violations) > 0 {
					t.Logf("seed %d: %s", seed, violations[0])
					return
				}
			}
			t.Fatal("every schedule passed")
		})
	}
}

const ttl = 10 * time.Second

// calmly runs f with two proxies on a good network, and lease 1 granted by the
// first. It returns how long the lease lived.
func calmly(t *testing.T, f func(w *world, first, second *node)) (lived time.Duration) {
	synctest.Test(t, func(t *testing.T) {
		w, began := newWorld(1), time.Now()
		ctx, cancel := context.WithCancel(t.Context())
		first, second := w.start(ctx), w.start(ctx)
		first.grant(1, ttl)
		f(w, first, second)
		time.Sleep(3 * ttl)
		cancel()
		require.Empty(t, w.settle())
		lived = w.leases[1].ended.Sub(began)
	})
	return lived
}

func TestAnElectionDoesNotRestartTheCountdown(t *testing.T) {
	var left int64
	lived := calmly(t, func(w *world, first, _ *node) {
		time.Sleep(5500 * time.Millisecond)
		w.elect(time.Second)
		time.Sleep(2 * time.Second)
		left, _ = first.keeper.remaining(first.ctx, 1, 9)
	})
	require.EqualValues(t, 2, left)
	require.InDelta(t, ttl+tick, lived, float64(tick))
}

func TestALeaseThatIsRenewedElsewhereIsLetGo(t *testing.T) {
	lived := calmly(t, func(w *world, _, _ *node) {
		time.Sleep(ttl - time.Second)
		w.renewDirectly(1)
		time.Sleep(ttl / 2)
		w.elect(0)
	})
	require.InDelta(t, ttl-time.Second+ttl/2+ttl, lived, float64(tick))
}

func TestALaterLeaseWithTheSameIDIsLeftToEtcd(t *testing.T) {
	lived := calmly(t, func(w *world, _, _ *node) {
		w.locked(func() { w.leases[1] = &modelLease{ttl: ttl + time.Second, expires: time.Now().Add(ttl + time.Second)} })
		time.Sleep(time.Second)
		w.elect(0)
	})
	require.Equal(t, ttl+2*time.Second, lived.Truncate(time.Second))
}

// oneElection grants a lease through a proxy, moves the leader at a moment, and returns how
// long the lease lived. A holder with a period renews directly, for three TTLs.
func oneElection(t *testing.T, ttl, at, period time.Duration) (lived time.Duration) {
	synctest.Test(t, func(t *testing.T) {
		w, began := newWorld(uint64(at)), time.Now()
		w.extension = time.Second
		ctx, cancel := context.WithTimeout(t.Context(), 3*ttl)
		defer cancel()
		w.start(ctx).grant(1, ttl)
		w.running.Go(func() { time.Sleep(at); w.elect(0) })
		for period > 0 && wake.Sleep(ctx, period) {
			w.renewDirectly(1)
		}
		<-ctx.Done()
		w.settle()
		lived = cmp.Or(w.leases[1].ended, time.Now()).Sub(began)
	})
	return lived
}

func TestAHolderThatRenewsDirectlyKeepsItsLeaseWheneverTheLeaderMoves(t *testing.T) {
	t.Parallel()
	for _, seconds := range []time.Duration{2, 3, 4, 5, 6, 10, 30} {
		ttl := seconds * time.Second
		for at := 30 * time.Millisecond; at < ttl; at += ttl / 37 {
			// clientv3's period is between these.
			for _, period := range []time.Duration{ttl / 3, ttl/3 + 500*time.Millisecond} {
				require.GreaterOrEqual(t, oneElection(t, ttl, at, period), 3*ttl, "TTL %s, moved at %s, renewed each %s", ttl, at, period)
			}
		}
	}
}

func TestADeadHoldersLeaseEndsAboutOnTimeWheneverTheLeaderMoves(t *testing.T) {
	t.Parallel()
	for seconds, late := range map[time.Duration]time.Duration{2: 3100, 5: 2600, 10: 1200, 15: 100, 60: 100} {
		ttl := seconds * time.Second
		for at := 30 * time.Millisecond; at < ttl; at += ttl / 37 {
			lived := oneElection(t, ttl, at, 0)
			require.GreaterOrEqual(t, lived, ttl, "TTL %s, moved at %s", ttl, at)
			require.LessOrEqual(t, lived, ttl+late*time.Millisecond, "TTL %s, moved at %s", ttl, at)
		}
	}
}

func TestAHolderThatTriesElsewhereThroughAnOutageKeepsItsLease(t *testing.T) {
	var kept bool
	calmly(t, func(w *world, _, second *node) {
		time.Sleep(ttl / 2)
		w.elect(2 * ttl)
		kept = second.keepAlive(1, 3*ttl)
	})
	require.True(t, kept)
}

func TestAnUnansweredAttemptCountsAsASignOfLife(t *testing.T) {
	var first, later bool
	calmly(t, func(w *world, owner, _ *node) {
		time.Sleep(ttl / 2)
		w.elect(ttl / 2)
		first = owner.keepAlive(1, time.Second)
		time.Sleep(ttl - 2*time.Second)
		later = owner.keepAlive(1, time.Second)
	})
	require.False(t, first)
	require.True(t, later)
}

func TestWithoutALivingOwnerEtcdsOwnExpiryApplies(t *testing.T) {
	lived := calmly(t, func(w *world, first, _ *node) {
		first.kill()
		time.Sleep(ttl / 2)
		w.elect(0)
	})
	require.InDelta(t, ttl/2+ttl, lived, float64(tick))
}

func TestTheRateOfRevocationDoesNotDependOnHowSlowEtcdIs(t *testing.T) {
	const leases = 3000
	for _, distance := range []time.Duration{0, 100 * time.Millisecond} {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(1)
			w.distance = distance
			ctx, cancel := context.WithCancel(t.Context())
			owner, due := w.start(ctx), time.Now().Add(ttl)
			for id := range int64(leases) {
				w.running.Go(func() { owner.grant(id, ttl) })
			}
			time.Sleep(ttl - time.Second)
			w.elect(0)

			time.Sleep(time.Until(due.Add(leases / 2 * time.Second / revokeRate)))
			require.LessOrEqual(t, owner.keeper.revoked.Load(), int64(leases/2+revokeRate/10))
			time.Sleep(time.Until(due.Add(leases*time.Second/revokeRate + time.Second + 2*distance)))
			require.EqualValues(t, leases, owner.keeper.revoked.Load())
			cancel()
			require.Empty(t, w.settle())
		})
	}
}
