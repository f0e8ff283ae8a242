package snapshot

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/mvcc"

	"github.com/caddyetcd/caddy-etcd/internal/budget"
)

const (
	valueSize = 1000
	// many keys make a snapshot of which the budget takes three.
	many       = 200
	testBudget = 2 << 20
	pageKeys   = 16
	pageTime   = time.Millisecond
)

var errFull = errors.New("full")

// A fakeStore has the keys 0000, 0001 and so on, and each value names the revision read.
// A page takes pageTime, and every test runs on a fake clock.
type fakeStore struct {
	rev, compacted atomic.Int64
	// finished counts the readings that reached their range's end, and read the keys.
	finished, read atomic.Int64
}

func newStore() *fakeStore {
	s := new(fakeStore)
	s.rev.Store(1)
	return s
}

func (s *fakeStore) Rev() int64 { return s.rev.Load() }

func keyOf(i int) []byte       { return fmt.Appendf(nil, "%04d", i) }
func valueAt(rev int64) []byte { return fmt.Appendf(nil, "%*d", valueSize, rev) }

func (s *fakeStore) Scan(_ context.Context, req *pb.RangeRequest, visit func([]*mvccpb.KeyValue) bool) (*pb.RangeResponse, error) {
	from, _ := strconv.Atoi(string(req.Key))
	end, _ := strconv.Atoi(string(req.RangeEnd))
	for value := valueAt(req.Revision); from < end; {
		time.Sleep(pageTime)
		if req.Revision < s.compacted.Load() {
			return nil, mvcc.ErrCompacted
		}
		var page []*mvccpb.KeyValue
		for ; from < end && len(page) < pageKeys; from++ {
			page = append(page, &mvccpb.KeyValue{Key: keyOf(from), Value: value})
		}
		s.read.Add(int64(len(page)))
		if !visit(page) {
			return new(pb.RangeResponse), nil
		}
	}
	s.finished.Add(1)
	return new(pb.RangeResponse), nil
}

type fixture struct {
	*Pool
	t     *testing.T
	store *fakeStore
}

// run also checks that the test leaves no goroutine, build or claim behind.
func run(t *testing.T, opts Options, test func(*testing.T, fixture)) {
	synctest.Test(t, func(t *testing.T) {
		opts.Budget, opts.Separator = budget.New(testBudget, errFull), ","
		opts.Encode = func(out *bufio.Writer, kv *mvccpb.KeyValue) { _, _ = fmt.Fprintf(out, "%s=%s", kv.Key, kv.Value) }
		f := fixture{NewPool(opts), t, newStore()}
		test(t, f)
		require.Empty(t, f.newest)
		all := opts.Budget.Claim()
		require.NoError(t, all.Resize(2*testBudget), "a claim is left")
	})
}

func (f fixture) join(from, n int) *Share { return f.Join(f.store, keyOf(from), keyOf(from+n)) }

// check waits for a snapshot, and returns its revision.
func (f fixture) check(share *Share, from, n int) int64 {
	got, err := share.Wait(f.t.Context())
	assert.NoError(f.t, err)
	var want []string
	value := valueAt(got.Revision)
	for i := range n {
		want = append(want, fmt.Sprintf("%s=%s", keyOf(from+i), value))
	}
	assert.True(f.t, strings.Join(want, ",") == string(slices.Concat(got.Chunks...)), "the snapshot is not the range at %d", got.Revision)
	return got.Revision
}

// fill holds snapshots until the budget takes no more.
func (f fixture) fill() (held []*Share) {
	for i := range 3 {
		held = append(held, f.join(100+i, many))
		f.check(held[i], 100+i, many)
	}
	return held
}

func release(shares ...*Share) {
	for _, s := range shares {
		s.Release()
	}
}

func TestCallersAtOneRevisionShareOneReading(t *testing.T) {
	run(t, Options{}, func(t *testing.T, f fixture) {
		var shares []*Share
		for range 50 {
			shares = append(shares, f.join(0, many))
			time.Sleep(pageTime)
		}
		for _, share := range shares {
			f.check(share, 0, many)
		}
		require.EqualValues(t, 1, f.store.finished.Load())
		release(shares...)
	})
}

func TestUnderWritesCallersShareTheNextReadingAndNoneIsStale(t *testing.T) {
	run(t, Options{}, func(t *testing.T, f fixture) {
		var callers sync.WaitGroup
		for range 100 {
			written := f.store.rev.Add(1)
			share := f.join(0, many)
			callers.Go(func() {
				defer share.Release()
				assert.GreaterOrEqual(t, f.check(share, 0, many), written)
			})
			time.Sleep(pageTime / 3)
		}
		callers.Wait()
		require.LessOrEqual(t, f.store.finished.Load(), int64(4), "the arrivals last for under three readings")
	})
}

func TestACallerWhoLeavesFailsNobodyAndTheLastStopsTheBuild(t *testing.T) {
	run(t, Options{}, func(t *testing.T, f fixture) {
		first, second := f.join(0, many), f.join(0, many)
		time.Sleep(2 * pageTime)
		first.Release()
		f.check(second, 0, many)
		second.Release()

		alone := f.join(0, many)
		time.Sleep(pageTime * 3 / 2)
		f.store.rev.Add(1)
		next := f.join(0, many)
		alone.Release()
		require.EqualValues(t, 2, f.check(next, 0, many))
		require.EqualValues(t, 2, f.store.finished.Load())
		next.Release()
	})
}

func TestALargeSnapshotWaitsItsTurnAndASmallOneDoesNot(t *testing.T) {
	run(t, Options{}, func(t *testing.T, f fixture) {
		held := f.fill()
		first := f.join(0, many)
		time.Sleep(time.Second)
		second := f.join(1, many)
		time.Sleep(time.Second)
		require.True(t, f.Starved())
		small := f.join(0, 10)
		f.check(small, 0, 10)

		// One who comes during the wait shares its outcome, at whatever revision.
		f.store.rev.Add(1)
		late := f.join(0, many)
		held[0].Release()
		require.EqualValues(t, 2, f.check(first, 0, many))
		require.EqualValues(t, 2, f.check(late, 0, many))
		brief, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := second.Wait(brief)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		release(first, late)
		f.check(second, 1, many)
		require.False(t, f.Starved())
		release(held[1], held[2], second, small)
	})
}

func TestManyDifferentSnapshotsAreAllServedWithinTheBudget(t *testing.T) {
	run(t, Options{}, func(t *testing.T, f fixture) {
		var callers sync.WaitGroup
		var holding atomic.Int64
		for i := range 30 {
			callers.Go(func() {
				share := f.join(i, many)
				defer share.Release()
				f.check(share, i, many)
				assert.LessOrEqual(t, holding.Add(1), int64(3))
				time.Sleep(time.Second)
				holding.Add(-1)
			})
		}
		callers.Wait()
	})
}

func TestAWaitIsRefusedAtItsLimit(t *testing.T) {
	for patience, want := range map[time.Duration]error{time.Second: ErrBusy, 0: errFull} {
		run(t, Options{Patience: patience}, func(t *testing.T, f fixture) {
			held, began := f.fill(), time.Now()
			refused := f.join(0, many)
			_, err := refused.Wait(t.Context())
			require.ErrorIs(t, err, want)
			require.GreaterOrEqual(t, time.Since(began), patience)
			release(held...)
			again := f.join(0, many)
			f.check(again, 0, many)
			release(refused, again)
		})
	}
}

func TestARangeOverTheLimitIsNotReadToItsEnd(t *testing.T) {
	run(t, Options{Limit: 10 * valueSize}, func(t *testing.T, f fixture) {
		share := f.join(0, many)
		defer share.Release()
		_, err := share.Wait(t.Context())
		require.ErrorIs(t, err, ErrTooLarge)
		require.Less(t, f.store.read.Load(), int64(25))
	})
}

func TestAReadingThatCompactionOvertakesStartsOver(t *testing.T) {
	run(t, Options{}, func(t *testing.T, f fixture) {
		share := f.join(0, 20)
		defer share.Release()
		time.Sleep(pageTime * 3 / 2)
		f.store.compacted.Store(f.store.rev.Add(1))
		require.EqualValues(t, 2, f.check(share, 0, 20))
	})
}
