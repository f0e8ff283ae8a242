// Package snapshot reads a range of the mirror once for all who want it, and keeps it
// encoded until the last of them is done.
//
// A caller needs the range at the store's present revision, or at any later one. So it
// shares the range's newest build if that has not chosen its revision yet, or has chosen
// one that is late enough. Otherwise it starts a build that waits for the newest to end,
// and that all who come meanwhile share. Under any rate of writes a range is thus read by
// one build at a time, and no caller waits for more than two.
//
// A build claims each chunk from a budget before it keeps it. If it is refused, it gives
// everything back, reads on only to learn the size, and waits its turn for that much. As
// none waits while it holds a part, builds cannot block one another. A build belongs to
// those who hold a Share of it: the last to leave stops it, and waits for it.
package snapshot

import (
	"bufio"
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"golang.org/x/sync/semaphore"

	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// ItemCost is what an item counts against a limit, on top of its key and value.
const ItemCost = 64

// maxReaders keeps a large machine from having many pages in memory, which no claim covers.
const maxReaders = 8

var (
	// ErrTooLarge refuses a range that is over Options.Limit.
	ErrTooLarge = errors.New("the snapshot is over its limit")
	// ErrBusy refuses a caller who has waited for Options.Patience.
	ErrBusy = errors.New("the snapshot has waited too long for its turn")
)

// A Store is the mirror's. Its errors are mvcc's.
type Store interface {
	Rev() int64
	Scan(context.Context, *pb.RangeRequest, func([]*mvccpb.KeyValue) bool) (*pb.RangeResponse, error)
}

// Options are a Pool's settings.
type Options struct {
	// Encode writes one item. The Writer keeps its own errors.
	Encode func(out *bufio.Writer, kv *mvccpb.KeyValue)
	// Hash, if set, gives an item's part of the snapshot's Digest.
	Hash func(kv *mvccpb.KeyValue) uint64
	// Separator goes between items.
	Separator string
	// Budget covers the snapshots that are being built or shared. Its refusal of a
	// claim that waits ends that build.
	Budget *budget.Budget
	// Limit bounds a range's keys, values and ItemCosts, and Patience the wait for it.
	// Zero is no bound.
	Limit    int
	Patience time.Duration
}

// A Pool has the snapshots of one encoding.
type Pool struct {
	opts Options
	// Every build starts in the quick lane, and moves to the bulk lane once it is over
	// budget.Small. So a small snapshot never queues behind the whole of large ones.
	quick, bulk lane
	// starved counts the builds that wait for the budget.
	starved atomic.Int64

	// mu guards newest, and each build's rev and shares.
	mu     sync.Mutex
	newest map[span]*build
}

// A span is a range of one store, as on the wire.
type span struct {
	store    Store
	key, end string
}

// NewPool returns an empty Pool. It needs no closing.
func NewPool(opts Options) *Pool {
	readers := int64(min(runtime.GOMAXPROCS(0), maxReaders))
	return &Pool{opts: opts, quick: semaphore.NewWeighted(readers), bulk: semaphore.NewWeighted(readers), newest: map[span]*build{}}
}

// Starved reports whether a snapshot is waiting for memory that others hold.
func (p *Pool) Starved() bool { return p.starved.Load() > 0 }

// A Snapshot is a range at one revision. Its Chunks are shared, and must not be changed.
type Snapshot struct {
	Revision int64
	Chunks   [][]byte
	// Digest is the sum of Options.Hash over the items.
	Digest uint64
}

// A Share is one caller's place in a build, and then its hold on the result. It is for
// one goroutine, and must be released.
type Share struct {
	build  *build
	joined time.Time
}

// Join asks for a range as of the store's present revision, or a later one.
func (p *Pool) Join(store Store, key, end []byte) *Share {
	want, needed := span{store, string(key), string(end)}, store.Rev()
	p.mu.Lock()
	defer p.mu.Unlock()
	b := p.newest[want]
	if b == nil || b.rev != undecided && b.rev < needed {
		b = p.start(want, b)
		p.newest[want] = b
	}
	b.shares++
	return &Share{b, time.Now()}
}

// start begins a build that waits for previous, if there is one.
func (p *Pool) start(want span, previous *build) *build {
	ctx, stop := context.WithCancel(context.Background())
	b := &build{pool: p, span: want, stop: stop, done: make(chan struct{}), claim: p.opts.Budget.Claim()}
	var turn <-chan struct{}
	if previous != nil {
		turn = previous.done
	}
	contain.Go(func() {
		defer close(b.done)
		if b.err = contain.Do(func() error { return b.run(ctx, turn) }); b.err != nil {
			b.discard()
			p.mu.Lock()
			defer p.mu.Unlock()
			p.withdraw(b)
		}
	})
	return b
}

// withdraw keeps later callers from sharing b. It needs p.mu.
func (p *Pool) withdraw(b *build) {
	if p.newest[b.span] == b {
		delete(p.newest, b.span)
	}
}

// Wait returns the snapshot. If ctx ends first the Share keeps its place, and Wait may be
// called again.
func (s *Share) Wait(ctx context.Context) (Snapshot, error) {
	b := s.build
	var tooLate <-chan time.Time
	if patience := b.pool.opts.Patience; patience > 0 {
		tooLate = time.After(patience - time.Since(s.joined))
	}
	var err error
	select {
	case <-b.done:
	case <-tooLate:
		err = ErrBusy
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	select {
	case <-b.done:
		return Snapshot{b.rev, b.chunks, b.digest}, b.err
	default:
		return Snapshot{}, err
	}
}

// Release must be called once, after the last use of the snapshot's Chunks.
func (s *Share) Release() {
	b, p := s.build, s.build.pool
	p.mu.Lock()
	b.shares--
	last := b.shares == 0
	if last {
		p.withdraw(b)
	}
	p.mu.Unlock()
	if last {
		b.stop()
		<-b.done
		b.discard()
	}
}
