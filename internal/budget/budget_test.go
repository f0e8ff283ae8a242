package budget

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var errFull = errors.New("full")

func TestLargeMessagesShareABudgetThatSmallOnesDoNotNeed(t *testing.T) {
	const size, many = 1 << 20, 16
	b := New(many*size, errFull)
	claims := make([]Claim, many)
	for i := range claims {
		claims[i] = b.Claim()
		require.NoError(t, claims[i].Resize(size/2))
		require.NoError(t, claims[i].Resize(size))
	}
	late := b.Claim()
	require.NoError(t, late.Resize(Small))
	require.ErrorIs(t, late.Resize(Small+1), errFull)
	claims[0].Release()
	require.NoError(t, late.Resize(size))

	late.Release()
	for i := range claims {
		claims[i].Release()
	}
	require.Zero(t, b.used)
}

func TestAMessageLargerThanTheBudgetPassesOnlyAlone(t *testing.T) {
	b := New(2*Small, errFull)
	huge, other := b.Claim(), b.Claim()
	require.NoError(t, other.Resize(Small+1))
	require.ErrorIs(t, huge.Resize(100*Small), errFull)
	other.Release()
	require.NoError(t, huge.Resize(100*Small))
	require.ErrorIs(t, other.Resize(Small+1), errFull)
}

const mib = 1 << 20

// A pending is a claim that waits in a goroutine of its own.
type pending struct {
	Claim
	result chan error
}

// start returns once the claim has been answered or is in a queue.
func start(ctx context.Context, b *Budget, wait func(*Claim, context.Context, int) error, size int) *pending {
	p := &pending{Claim: b.Claim(), result: make(chan error, 1)}
	go func() { p.result <- wait(&p.Claim, ctx, size) }()
	synctest.Wait()
	return p
}

func (p *pending) waits() bool {
	synctest.Wait()
	return len(p.result) == 0
}

func holding(t *testing.T, b *Budget, size int) *Claim {
	t.Helper()
	c := b.Claim()
	require.True(t, c.Try(size))
	return &c
}

func TestClaimsAreLetInInTheOrderOfArrival(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := New(8*mib, errFull)
		first := holding(t, b, 4*mib)
		huge := start(t.Context(), b, (*Claim).Wait, 100*mib)
		fitting := start(t.Context(), b, (*Claim).Wait, mib)
		require.True(t, huge.waits())
		require.True(t, fitting.waits())
		require.False(t, first.Try(5*mib))

		first.Release()
		require.NoError(t, <-huge.result)
		require.True(t, fitting.waits())
		huge.Release()
		require.NoError(t, <-fitting.result)
	})
}

func TestAQueueKeepsOutNeitherSmallMessagesNorThoseThatCannotWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := New(8*mib, errFull)
		holding(t, b, 6*mib)
		require.True(t, start(t.Context(), b, (*Claim).Wait, mib).waits())
		other := b.Claim()
		require.NoError(t, other.Wait(t.Context(), Small))
		require.NoError(t, other.Resize(2*mib))
	})
}

func TestAnUrgentClaimWaitsOnlyForItsOwnKind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := New(8*mib, errFull)
		holding(t, b, 100*mib)
		usual := start(t.Context(), b, (*Claim).Wait, mib)
		first := start(t.Context(), b, (*Claim).WaitUrgently, mib)
		require.False(t, first.waits())
		second := start(t.Context(), b, (*Claim).WaitUrgently, mib)
		require.True(t, second.waits())
		first.Release()
		require.NoError(t, <-second.result)
		require.True(t, usual.waits())
	})
}

func TestClaimsThatGrowDoNotWaitForEachOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := New(8*mib, errFull)
		request := b.Claim()
		require.NoError(t, request.Resize(2*mib))
		var growing sync.WaitGroup
		for _, c := range []*Claim{holding(t, b, 2*mib), holding(t, b, 2*mib)} {
			growing.Go(func() {
				defer c.Release()
				assert.NoError(t, c.Wait(t.Context(), 7*mib))
			})
		}
		growing.Wait()
	})
}

func TestAClaimThatLeavesTheQueueLetsTheNextIn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := New(8*mib, errFull)
		holding(t, b, 4*mib)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		hasty, next := start(ctx, b, (*Claim).Wait, 4*mib), start(t.Context(), b, (*Claim).Wait, mib)
		require.ErrorIs(t, <-hasty.result, context.DeadlineExceeded)
		require.NoError(t, <-next.result)
		require.EqualValues(t, 5*mib, b.used)
	})
}

func TestWaitingIsLimitedInNumberAndTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, began := New(mib, errFull), time.Now()
		holding(t, b, mib)
		var last *pending
		for range MaxWaiting {
			last = start(t.Context(), b, (*Claim).Wait, mib)
		}
		require.ErrorIs(t, <-start(t.Context(), b, (*Claim).Wait, mib).result, errFull)
		require.Zero(t, time.Since(began))
		require.ErrorIs(t, <-last.result, errFull)
		require.Equal(t, MaxWait, time.Since(began))
	})
}

func TestRandomClaimsStayWithinTheLimitAndGiveAllBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limit, largest = 16 * mib, 4 * mib
		b := New(limit, errFull)
		var inUse, served atomic.Int64
		var calls sync.WaitGroup
		for seed := range uint64(64) {
			calls.Go(func() {
				rng := rand.New(rand.NewPCG(seed, 0))
				for range 100 {
					ctx, cancel := context.WithTimeout(t.Context(), time.Duration(rng.IntN(20))*time.Millisecond)
					c, size := b.Claim(), Small+1+rng.IntN(largest-Small)
					c.Try(size / 2)
					wait := []func(context.Context, int) error{c.Wait, c.Wait, c.WaitUrgently}[rng.IntN(3)]
					if wait(ctx, size) == nil {
						served.Add(1)
						assert.LessOrEqual(t, inUse.Add(int64(size)), int64(limit+2*largest))
						time.Sleep(time.Millisecond)
						inUse.Add(-int64(size))
						c.Release()
					}
					cancel()
				}
			})
		}
		calls.Wait()
		require.Greater(t, served.Load(), int64(1000))
		require.Zero(t, b.used)
		require.Zero(t, b.usual.turns+b.urgent.turns+b.usual.queue.Len()+b.urgent.queue.Len())
	})
}
