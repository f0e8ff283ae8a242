package watchproxy

import (
	"cmp"
	"context"
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/snapshot"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/hub"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

// syncPatience is how long a snapshot waits to be linearizable. After that, or
// while etcd is away, it is the mirror's last known state.
const syncPatience = time.Second

// errBroken marks a mirror that may not be back soon. The Follower stays valid.
var errBroken = errors.New("the mirror is out of order")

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

// A Selection is what to follow.
type Selection struct {
	// Key and End are a range as on the wire. Key is not empty.
	Key, End []byte
	// Resume says to go on with the changes after the revision After, and not to
	// begin with a snapshot.
	Resume bool
	After  int64
	// Verify, if set, is asked whether to go on from After, with a store that has reached it. If it
	// says no, the Follower begins with a snapshot.
	Verify func(*mirror.Store, History) (bool, error)
	// HashReplaced, if set, is given each item that a change has replaced: see Replaced.
	HashReplaced func(*mvccpb.KeyValue) uint64
}

// A History tells the cluster's present history from those that it has replaced.
type History = hub.History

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
	// history is that of the last watch.
	history History
	// unconfirmed says that etcd did not answer when the Follower last needed that.
	unconfirmed bool
	// replaced sums the hashes of what the last changes replaced, and lacksReplaced says that some of that
	// was compacted. The items are not kept: those of one delete may be as large as a snapshot.
	replaced      uint64
	lacksReplaced bool

	snapshots *snapshot.Pool
	// share is a snapshot of shareOf that is awaited or, once watching, the one last yielded.
	share   *snapshot.Share
	shareOf *mirror.Store
	encoded snapshot.Snapshot
}

// FollowEncoded returns a Follower, which must be closed. Its snapshots come from the pool, and
// have no Items: see Encoded.
func (p *Proxy) FollowEncoded(sel Selection, snapshots *snapshot.Pool) *Follower {
	return &Follower{proxy: p, sel: sel, feed: p.hub.Follow(), snapshots: snapshots}
}

// Encoded returns the snapshot last yielded. It is shared, must not be changed, and is
// held until Release or the next call for an update.
func (f *Follower) Encoded() [][]byte { return f.encoded.Chunks }

// Digest is that of the snapshot which Encoded returns.
func (f *Follower) Digest() uint64 { return f.encoded.Digest }

// Replaced returns the sum of HashReplaced for the changes last yielded, and whether that has all that
// they replaced.
func (f *Follower) Replaced() (sum uint64, complete bool) { return f.replaced, !f.lacksReplaced }

// History is that of the update last yielded.
func (f *Follower) History() History { return f.history }

// Unconfirmed reports whether the last call went on without etcd's answer. Its snapshot may then lack
// writes that had finished, or the cursor is still ahead of the mirror.
func (f *Follower) Unconfirmed() bool { return f.unconfirmed }

// Queued reports whether the last call ended in the wait for a snapshot's turn. The
// next call goes on from the same place in the queue.
func (f *Follower) Queued() bool { return f.share != nil && !f.watching }

// Release gives up the snapshot last yielded, or the place in the queue for one.
func (f *Follower) Release() {
	if f.share != nil {
		f.share.Release()
	}
	f.share, f.shareOf, f.encoded = nil, nil, snapshot.Snapshot{}
}

// Next waits for the next update. After an error it may be called again.
func (f *Follower) Next(ctx context.Context) (Update, error) { return f.next(ctx, false) }

// Backlog is Next for the updates that the mirror already has. It returns the zero Update
// as soon as it is known that there is none.
func (f *Follower) Backlog(ctx context.Context) (Update, error) { return f.next(ctx, true) }

func (f *Follower) next(ctx context.Context, onlyBacklog bool) (Update, error) {
	for {
		if update, err := f.Start(ctx); err != nil || update.Snapshot {
			return update, err
		}
		if !f.watching {
			if err := f.awaitVerdict(ctx); err != nil {
				return Update{}, err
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
	var update Update
	var resp pb.WatchResponse
	for part := range p.Parts {
		if err := proto.Unmarshal(part, &resp); err != nil {
			return Update{}, err
		}
		// One without a reason is the end of the watch that this one has replaced.
		if resp.CompactRevision != 0 || resp.CancelReason != "" {
			f.watching, f.sel.Resume = false, false
		}
		for _, ev := range resp.Events {
			update.Revision = ev.Kv.ModRevision
			update.Items = append(update.Items, Item{ev.Kv.Key, ev.Kv.Value, ev.Kv.ModRevision, ev.Type == mvccpb.Event_DELETE})
			if ev.PrevKv != nil {
				f.replaced += f.sel.HashReplaced(ev.PrevKv)
			} else if ev.Kv.CreateRevision != ev.Kv.ModRevision {
				f.lacksReplaced = true
			}
		}
	}
	if len(update.Items) > 0 {
		f.sel.After = update.Revision
	}
	return update, nil
}

func (f *Follower) wait(ctx context.Context, until <-chan struct{}) error {
	if f.feed.State().Fault != nil {
		return errors.Join(errBroken, f.proxy.Fault())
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
func (f *Follower) Start(ctx context.Context) (Update, error) {
	f.replaced, f.lacksReplaced = 0, false
	if f.watching {
		f.Release()
		f.unconfirmed = false
	}
	for !f.watching {
		if f.share != nil {
			update, err := f.takeSnapshot(ctx)
			if err != nil || update.Snapshot {
				return update, err
			}
			continue
		}
		state, err := f.awaitStore(ctx, nil)
		if err != nil {
			return Update{}, err
		}
		store, trusted := f.checkCursor(ctx, state)
		f.unconfirmed = !trusted
		switch {
		case !f.sel.Resume && ctx.Err() != nil:
			// The barrier may have been cut short, and the snapshot would then be stale.
			return Update{}, context.Cause(ctx)
		case !f.sel.Resume:
			f.share, f.shareOf = f.snapshots.Join(store, f.sel.Key, f.sel.End), store
		case trusted:
			if err := f.resume(ctx, store); err != nil {
				return Update{}, err
			}
		default:
			return Update{}, nil
		}
	}
	return Update{}, nil
}

// resume watches on from the cursor, or drops one that Verify refuses. It does neither if store is gone.
func (f *Follower) resume(ctx context.Context, store *mirror.Store) error {
	if f.sel.Verify != nil {
		state := f.feed.State()
		if state.Store != store {
			return context.Cause(ctx)
		}
		accepted, err := f.sel.Verify(store, state.History)
		if errors.Is(err, mirror.ErrStore) {
			_, err = f.awaitStore(ctx, store)
			return err
		}
		if err != nil {
			return err
		}
		f.sel.Resume = accepted
	}
	if f.sel.Resume {
		f.watchAfter(store, f.sel.After)
	}
	return nil
}

// reachedCursor reports whether the Follower can judge its cursor without asking etcd.
func (f *Follower) reachedCursor(state hub.State) bool {
	if f.sel.Verify != nil {
		return f.sel.After <= state.Store.Rev()
	}
	return f.sel.After <= state.Now
}

// awaitStore waits until the hub has a store with the selection's keys, other than one that has failed.
func (f *Follower) awaitStore(ctx context.Context, failed *mirror.Store) (hub.State, error) {
	for {
		adopted := f.feed.Adopted()
		if state := f.feed.State(); state.Store != nil && state.Store != failed && state.Store.Covers(f.sel.Key, f.sel.End) {
			return state, nil
		}
		if err := f.wait(ctx, adopted); err != nil {
			return hub.State{}, err
		}
	}
}

// checkCursor drops a cursor whose history is gone, and returns the store to go on from.
// If there is no cursor, that store has every finished write, unless etcd is away.
//
// A cursor beyond the mirror may be from a proxy that is ahead, or from another history.
// Only etcd can tell which, so while it is away that cursor is kept but not trusted.
func (f *Follower) checkCursor(ctx context.Context, state hub.State) (store *mirror.Store, trusted bool) {
	if f.sel.After+1 < state.Compacted {
		f.sel.Resume = false
	}
	if f.sel.Resume && f.reachedCursor(state) {
		return state.Store, true
	}
	synced, err := f.sync(ctx)
	if err != nil || synced.Prefix() != state.Store.Prefix() {
		return state.Store, false
	}
	if f.sel.After > synced.Rev() {
		f.sel.Resume = false
	}
	return synced, true
}

func (f *Follower) sync(ctx context.Context) (*mirror.Store, error) {
	ctx, cancel := context.WithTimeout(ctx, syncPatience)
	defer cancel()
	store, _, err := f.proxy.mirror.Barrier(ctx)
	return store, err
}

// watchAfter starts the watch, unless the hub no longer has store.
func (f *Follower) watchAfter(store *mirror.Store, rev int64) {
	watch := wire.Create{Key: f.sel.Key, End: f.sel.End, Start: rev + 1}
	if f.sel.HashReplaced != nil {
		watch.Flags = wire.PrevKV
	}
	state := f.feed.State()
	f.watching = state.Store == store && f.feed.Watch(store, watch)
	if f.watching {
		f.sel.Resume, f.sel.After, f.history = true, rev, state.History
	}
}

// takeSnapshot waits for f.share, and watches on from it. It returns the zero Update if
// the snapshot has to be asked for again.
func (f *Follower) takeSnapshot(ctx context.Context) (Update, error) {
	store := f.shareOf
	shared, err := f.share.Wait(ctx)
	if err != nil && errors.Is(err, context.Cause(ctx)) {
		return Update{}, err
	}
	if err == nil {
		f.watchAfter(store, shared.Revision)
	}
	if f.watching {
		f.encoded = shared
		return Update{Snapshot: true, Revision: shared.Revision}, nil
	}
	f.Release()
	switch {
	case errors.Is(err, errAskAgain):
		err = nil
	case errors.Is(err, mirror.ErrStore):
		_, err = f.awaitStore(ctx, store)
	}
	return Update{}, err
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
func (f *Follower) Close() {
	f.Release()
	f.feed.Close()
}

// FollowEach calls f with each update of sel, until f fails or ctx ends. It
// waits out a mirror that is broken.
func (p *Proxy) FollowEach(ctx context.Context, sel Selection, f func(Update) error) error {
	follower := p.FollowEncoded(sel, p.followers.items)
	defer follower.Close()
	for {
		adopted := follower.feed.Adopted()
		update, err := follower.withItems(follower.Next(ctx))
		switch {
		case err == nil:
			err = f(update)
		case errors.Is(err, errBroken):
			select {
			case <-adopted:
			case <-ctx.Done():
			}
			err = nil
		}
		if err = cmp.Or(err, context.Cause(ctx)); err != nil {
			return err
		}
	}
}
