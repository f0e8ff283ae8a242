package watchproxy

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"slices"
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
	// runs while one is held, so a Follower waits for as long as it takes.
	itemBudget = 256 << 20
	// probePause is between the questions to an etcd that is away.
	probePause = 100 * time.Millisecond
)

var errAskAgain = errors.New("too many snapshots are waiting for memory")

// followers is what a Proxy's Followers share.
type followers struct {
	// items has the snapshots that withItems reads.
	items *snapshot.Pool

	// probing says that a Follower is asking for etcd, and probed tells when it stops.
	probing atomic.Bool
	probed  wake.Signal
}

func newItemPool() *snapshot.Pool {
	return snapshot.NewPool(snapshot.Options{
		Encode: func(out *bufio.Writer, kv *mvccpb.KeyValue) { _, _ = protodelim.MarshalTo(out, kv) },
		Budget: budget.New(itemBudget, errAskAgain),
	})
}

// withItems takes the result of a call for an update. If that is a snapshot, which must be of an item
// pool, it adds the Items. Those share no memory with the pool, or with one another.
func (f *Follower) withItems(update Update, err error) (Update, error) {
	if !update.Snapshot {
		return update, err
	}
	defer f.Release()
	// Reading uses up the list, which is shared too.
	unread := net.Buffers(slices.Clone(f.Encoded()))
	in := bufio.NewReader(&unread)
	var kv mvccpb.KeyValue
	for {
		err := protodelim.UnmarshalOptions{MaxSize: -1}.UnmarshalFrom(in, &kv)
		if errors.Is(err, io.EOF) {
			return update, nil
		} else if err != nil {
			return Update{}, err
		}
		update.Items = append(update.Items, Item{Key: kv.Key, Value: kv.Value, Revision: kv.ModRevision})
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
