package snapshot

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"golang.org/x/sync/semaphore"

	"github.com/caddyetcd/caddy-etcd/internal/budget"
)

const (
	// undecided is the revision of a build that is not reading, and has yet to.
	undecided  = 0
	chunkBytes = 32 << 10
)

var (
	errNotSmall = errors.New("the snapshot is too large for the quick lane")
	errNoRoom   = errors.New("the budget has no room for the snapshot")
)

// A lane has a place for each build that may read at once. They enter in order.
type lane = *semaphore.Weighted

// A build is one snapshot in the making, and then its result.
type build struct {
	pool *Pool
	span
	stop context.CancelFunc
	done chan struct{}

	// The pool's lock guards these two.
	rev    int64
	shares int

	// The rest belongs to the build's goroutine until done is closed.
	err    error
	chunks [][]byte
	digest uint64
	claim  budget.Claim
	// encoded counts the bytes of this reading.
	encoded int
	// measuring says that the budget has refused this reading, so that it keeps nothing.
	measuring bool
}

// charge is what a snapshot of size bytes takes of the budget. Go's collector lets the
// heap grow to twice what is in use, so a large one counts twice.
func charge(size int) int {
	if size <= budget.Small {
		return size
	}
	return 2 * size
}

// run waits for turn, unless that is nil, and reads the range until a reading is kept.
func (b *build) run(ctx context.Context, turn <-chan struct{}) error {
	if turn != nil {
		select {
		case <-turn:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	for in := b.pool.quick; ; {
		err := b.read(ctx, in)
		switch {
		case err == nil:
			return b.claim.Resize(charge(b.encoded))
		case errors.Is(err, errNotSmall):
			in = b.pool.bulk
			b.startOver()
		case errors.Is(err, mvcc.ErrCompacted):
			b.startOver()
		case errors.Is(err, errNoRoom):
			// The range may grow during the wait.
			size := b.encoded + b.encoded/8
			b.startOver()
			if err := b.awaitRoom(ctx, size); err != nil {
				return err
			}
		default:
			return err
		}
	}
}

// startOver forgets a reading. Those who come before the next one can share that.
func (b *build) startOver() {
	b.chunks, b.digest, b.encoded, b.measuring = nil, 0, 0, false
	b.pool.mu.Lock()
	defer b.pool.mu.Unlock()
	b.rev = undecided
}

func (b *build) chooseRevision() int64 {
	b.pool.mu.Lock()
	defer b.pool.mu.Unlock()
	b.rev = b.store.Rev()
	return b.rev
}

func (b *build) awaitRoom(ctx context.Context, size int) error {
	b.pool.starved.Add(1)
	defer b.pool.starved.Add(-1)
	return b.claim.Wait(ctx, charge(size))
}

func (b *build) discard() {
	b.chunks = nil
	b.claim.Release()
}

// read encodes the range as it is once the lane has a place.
func (b *build) read(ctx context.Context, in lane) error {
	if err := in.Acquire(ctx, 1); err != nil {
		return err
	}
	defer in.Release(1)
	opts := &b.pool.opts
	// Most small snapshots are tiny, and not worth a large buffer.
	out := bufio.NewWriter(b)
	if in == b.pool.bulk {
		out = bufio.NewWriterSize(b, chunkBytes)
	}
	size := 0
	var stopped error
	req := &pb.RangeRequest{Key: []byte(b.key), RangeEnd: []byte(b.end), Revision: b.chooseRevision()}
	_, err := b.store.Scan(ctx, req, func(page []*mvccpb.KeyValue) bool {
		for _, kv := range page {
			if size > 0 {
				_, _ = out.WriteString(opts.Separator)
			}
			size += ItemCost + len(kv.Key) + len(kv.Value)
			switch {
			case opts.Limit > 0 && size > opts.Limit:
				stopped = ErrTooLarge
			case in == b.pool.quick && size > budget.Small:
				stopped = errNotSmall
			default:
				opts.Encode(out, kv)
				if opts.Hash != nil {
					b.digest += opts.Hash(kv)
				}
			}
		}
		stopped = cmp.Or(stopped, ctx.Err())
		return stopped == nil
	})
	if err := cmp.Or(err, stopped); err != nil {
		return err
	}
	_ = out.Flush() // Write cannot fail.
	if b.measuring {
		return errNoRoom
	}
	return nil
}

// Write keeps a chunk if the budget has room for it, and otherwise only counts it.
func (b *build) Write(chunk []byte) (int, error) {
	b.encoded += len(chunk)
	if !b.measuring && b.claim.Try(charge(b.encoded)) {
		b.chunks = append(b.chunks, slices.Clone(chunk))
	} else {
		b.measuring = true
		b.discard()
	}
	return len(chunk), nil
}
