package watchproxy

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/hub"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

const (
	// syncPatience is how long a snapshot waits to be linearizable. After that, or
	// while etcd is away, it is the mirror's last known state.
	syncPatience = time.Second
	// retryPause is between attempts that need etcd, or a mirror, to come back.
	retryPause = 100 * time.Millisecond
	// A snapshot is read in pages that grow, so that one over its limit is found
	// to be so before much more than the limit has been read.
	firstSnapshotPage = 4
	// itemCost is charged for each item on top of its key and value.
	itemCost = 64
)

// ErrBroken marks a mirror that may not be back soon. The Follower stays valid.
var ErrBroken = errors.New("the mirror is out of order")

// An Update is a snapshot, or all the changes of one revision.
type Update struct {
	// Snapshot says that Items is every key as of Revision, in order. It replaces
	// all that was known before.
	Snapshot bool
	Revision int64
	Items    []Item
}

// An Item is a key's new state.
type Item struct {
	Key, Value []byte
	// Revision is the one that last changed the key.
	Revision int64
	Deleted  bool
}

// Size is the item's charge against a limit in bytes.
func (i Item) Size() int { return itemCost + len(i.Key) + len(i.Value) }

// A Selection is what to follow.
type Selection struct {
	// Key and End are a range as on the wire. Key is not empty.
	Key, End []byte
	// Resume says to go on with the changes after the revision After, and not to
	// begin with a snapshot.
	Resume bool
	After  int64
	// Admit, if set, is told the Size of a snapshot's items so far, as they are
	// read. Its error ends the snapshot.
	Admit func(size int) error
}

// A Follower yields a snapshot, then every change, and a fresh snapshot whenever
// the history that it needs is gone. It is a watch like any other, so it can be
// as slow as it likes. It checks no permission, and is for one goroutine.
type Follower struct {
	proxy *Proxy
	// sel.After is the last revision yielded, and sel.Resume whether there is one.
	sel  Selection
	feed *hub.Feed
	// watching is whether the feed has its watch.
	watching bool
}

// Follow returns a Follower, which must be closed.
func (p *Proxy) Follow(sel Selection) *Follower {
	return &Follower{proxy: p, sel: sel, feed: p.hub.Follow()}
}

// Next waits for the next update. After an error it may be called again.
func (f *Follower) Next(ctx context.Context) (Update, error) { return f.next(ctx, false) }

// Backlog is Next for the updates that the mirror already has. It returns the zero Update
// as soon as it is known that there is none.
func (f *Follower) Backlog(ctx context.Context) (Update, error) { return f.next(ctx, true) }

func (f *Follower) next(ctx context.Context, onlyBacklog bool) (Update, error) {
	for {
		if snapshot, err := f.Start(ctx); err != nil || snapshot.Snapshot {
			return snapshot, err
		}
		if !f.watching {
			if !wake.Sleep(ctx, retryPause) {
				return Update{}, context.Cause(ctx)
			}
			continue
		}
		if p := f.feed.Next(); p != nil {
			if update, err := f.decode(p); err != nil || len(update.Items) > 0 {
				return update, err
			}
			continue
		}
		var caughtUp <-chan struct{}
		if onlyBacklog {
			caughtUp = f.feed.CaughtUp()
			if _, current := f.feed.Position(); current {
				return Update{}, nil
			}
		}
		if err := f.wait(ctx, caughtUp); err != nil {
			return Update{}, err
		}
	}
}

// decode returns the zero Update for a response that has no events.
func (f *Follower) decode(p *wire.Payload) (Update, error) {
	var resp pb.WatchResponse
	if err := proto.Unmarshal(p.Fields(), &resp); err != nil {
		return Update{}, err
	}
	if resp.CompactRevision != 0 {
		f.watching, f.sel.Resume = false, false
	}
	if len(resp.Events) == 0 {
		return Update{}, nil
	}
	f.sel.After = resp.Events[0].Kv.ModRevision
	update := Update{Revision: f.sel.After, Items: make([]Item, len(resp.Events))}
	for i, ev := range resp.Events {
		update.Items[i] = Item{ev.Kv.Key, ev.Kv.Value, ev.Kv.ModRevision, ev.Type == mvccpb.Event_DELETE}
	}
	return update, nil
}

func (f *Follower) wait(ctx context.Context, until <-chan struct{}) error {
	if f.feed.State().Fault != nil {
		return errors.Join(ErrBroken, f.proxy.Fault())
	}
	select {
	case <-until:
	case <-f.feed.Bell():
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	return nil
}

// Start is the part of Next that waits for the mirror rather than for a change.
// It returns the snapshot if one is due, and otherwise the zero Update.
func (f *Follower) Start(ctx context.Context) (snapshot Update, err error) {
	for !f.watching {
		adopted := f.feed.Adopted()
		state := f.feed.State()
		store, ahead, compacted := state.Store, f.sel.After > state.Now, f.sel.After+1 < state.Compacted
		if store == nil {
			if err := f.wait(ctx, adopted); err != nil {
				return Update{}, err
			}
			continue
		}
		if f.sel.Resume = f.sel.Resume && !compacted; !f.sel.Resume || ahead {
			patient, cancel := context.WithTimeout(ctx, syncPatience)
			synced, err := f.proxy.mirror.Barrier(patient)
			cancel()
			switch {
			case err == nil:
				// A cursor beyond etcd's own revision is from another history.
				store, f.sel.Resume = synced, f.sel.Resume && f.sel.After <= synced.Rev()
			case f.sel.Resume:
				// Only etcd can tell that from a mirror that is behind. Next asks again.
				return Update{}, nil
			}
		}
		after := f.sel.After
		if snapshot = (Update{}); !f.sel.Resume {
			snapshot, err = f.snapshot(ctx, store)
			if errors.Is(err, mvcc.ErrCompacted) || errors.Is(err, mirror.ErrStore) {
				wake.Sleep(ctx, time.Millisecond)
				continue
			} else if err != nil {
				return Update{}, err
			}
			after = snapshot.Revision
		}
		if f.watching = f.feed.Watch(store, f.sel.Key, f.sel.End, after+1); f.watching {
			f.sel.Resume, f.sel.After = true, after
		}
	}
	return snapshot, nil
}

func (f *Follower) snapshot(ctx context.Context, store *mirror.Store) (Update, error) {
	update, size := Update{Snapshot: true, Revision: store.Rev()}, 0
	req := &pb.RangeRequest{Key: f.sel.Key, RangeEnd: f.sel.End, Revision: update.Revision, Limit: firstSnapshotPage}
	for {
		if ctx.Err() != nil {
			return Update{}, context.Cause(ctx)
		}
		page, err := store.Range(ctx, req)
		if err != nil {
			return Update{}, err
		}
		for _, kv := range page.Kvs {
			item := Item{Key: kv.Key, Value: kv.Value, Revision: kv.ModRevision}
			update.Items, size = append(update.Items, item), size+item.Size()
		}
		if f.sel.Admit != nil {
			if err := f.sel.Admit(size); err != nil {
				return Update{}, err
			}
		}
		if !page.More {
			return update, nil
		}
		req.Key, req.Limit = append(slices.Clip(page.Kvs[len(page.Kvs)-1].Key), 0), 2*req.Limit
	}
}

// Position returns a revision up to which every change has been yielded, and
// whether that is all that the mirror has.
func (f *Follower) Position() (rev int64, current bool) {
	if f.watching {
		rev, current = f.feed.Position()
	}
	return max(f.sel.After, rev), current
}

// Close ends the watch.
func (f *Follower) Close() { f.feed.Close() }

// FollowEach calls f with each update of sel, until f fails or ctx ends. It
// waits out a mirror that is broken.
func (p *Proxy) FollowEach(ctx context.Context, sel Selection, f func(Update) error) error {
	follower := p.Follow(sel)
	defer follower.Close()
	for {
		update, err := follower.Next(ctx)
		switch {
		case err == nil:
			err = f(update)
		case errors.Is(err, ErrBroken):
			wake.Sleep(ctx, retryPause)
			err = nil
		}
		if err = cmp.Or(err, context.Cause(ctx)); err != nil {
			return err
		}
	}
}
