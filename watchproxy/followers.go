package watchproxy

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/encoding/protodelim"

	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/snapshot"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// itemBudget covers the snapshots that Followers are about to copy. No caller's code
	// but Admit runs while one is held, so a Follower waits for as long as it takes.
	itemBudget = 256 << 20
	// probePause is between the questions to an etcd that is away.
	probePause = 100 * time.Millisecond
)

var errAskAgain = errors.New("too many snapshots are waiting for memory")

// followers is what a Proxy's Followers share. The zero value is ready.
type followers struct {
	once  sync.Once
	items *snapshot.Pool

	// probing says that a Follower is asking for etcd, and probed tells when it stops.
	probing atomic.Bool
	probed  wake.Signal
}

// itemSnapshots returns the pool whose snapshots decodeItems reads.
func (all *followers) itemSnapshots() *snapshot.Pool {
	all.once.Do(func() {
		all.items = snapshot.NewPool(snapshot.Options{
			Encode: func(out *bufio.Writer, kv *mvccpb.KeyValue) { _, _ = protodelim.MarshalTo(out, kv) },
			Budget: budget.New(itemBudget, errAskAgain),
		})
	})
	return all.items
}

// decodeItems returns items that share no memory with chunks, or with one another.
func decodeItems(chunks [][]byte, admit func(size int) error) (items []Item, err error) {
	// Reading uses up the list, which is shared too.
	unread := net.Buffers(slices.Clone(chunks))
	in := bufio.NewReader(&unread)
	var kv mvccpb.KeyValue
	for size := 0; ; {
		err := protodelim.UnmarshalOptions{MaxSize: -1}.UnmarshalFrom(in, &kv)
		if errors.Is(err, io.EOF) {
			return items, nil
		}
		item := Item{Key: kv.Key, Value: kv.Value, Revision: kv.ModRevision}
		items, size = append(items, item), size+item.Size()
		if err == nil && admit != nil {
			err = admit(size)
		}
		if err != nil {
			return nil, err
		}
	}
}

// awaitVerdict waits until a cursor that could not be trusted is worth checking again.
// The mirror does not announce that etcd is back, so one of the Followers that wait keeps
// asking, and wakes the others when it stops.
func (f *Follower) awaitVerdict(ctx context.Context) error {
	all := &f.proxy.followers
	probed := all.probed.Next()
	before := f.feed.State()
	if before.Store == nil || f.reachedCursor(before) {
		return nil
	}
	if !all.probing.CompareAndSwap(false, true) {
		return f.wait(ctx, probed)
	}
	defer all.probed.Broadcast()
	defer all.probing.Store(false)
	for wake.Sleep(ctx, probePause) {
		if _, err := f.sync(ctx); err == nil || f.feed.State() != before {
			break
		}
	}
	return context.Cause(ctx)
}
