package hub

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/lease"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

var simulations = flag.Uint64("simulations", 32, "number of seeds with which to simulate the hub")

var simKeys = []string{"a", "a/1", "a/2", "b", "b/1", "c", "d", "e"}

// A simWatch is what a client knows of one watch.
type simWatch struct {
	wire.Create
	// from is the first revision that it is owed, and told the last that a
	// response has vouched for.
	from, told   int64
	events       []*mvccpb.Event
	acknowledged bool
	// cancelling is set by the client's request, and ended by any cancellation.
	cancelling, ended bool
}

type simClient struct {
	*puppet
	watches []*simWatch
	// askedAt holds the cluster's known revision at each unanswered progress request.
	askedAt []int64
}

// A simulation interleaves everything that can happen to a hub.
type simulation struct {
	*world
	*rand.Rand
	keys        []string
	clients     []*simClient
	compactions []int64
}

func TestHubDeliversWhatMVCCWould(t *testing.T) {
	seeds := *simulations
	if testing.Short() {
		seeds = min(seeds, 8)
	}
	for seed := range seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			s := &simulation{world: newWorld(t, 2), Rand: rand.New(rand.NewPCG(seed, 0)), compactions: []int64{0}}
			// Short steps stand for many watches, and short pages for a long history.
			for _, sh := range s.hub.shards {
				sh.sizes = sizes{step: 1 << s.IntN(10), previous: 1 << s.IntN(4), page: 1 << s.IntN(6), lookup: s.Int64N(3)}
				sh.sizes.nearHead = sh.sizes.page << s.IntN(3)
				sh.forgetHistory()
			}
			// Every other one mirrors a prefix, and so has gaps.
			if s.keys = simKeys; seed%2 == 1 {
				s.Prefix, s.keys = "p", []string{"pa", "pa/1", "pa/2", "pb", "pb/1", "pc", "pd", "pe"}
			}
			s.Seed(0)
			for range 3 {
				s.clients = append(s.clients, &simClient{puppet: s.connect()})
			}
			for range 600 {
				s.act()
			}
			s.settle()
			s.compare()
			for _, c := range s.clients {
				c.Close()
			}
			s.requireEmpty()
		})
	}
}

// act has the mirror or a client do something.
func (s *simulation) act() {
	switch n := s.IntN(100); {
	case n < 20:
		s.write()
	case n < 42:
		s.followInSteps()
	case n < 44:
		if last := s.compacted(); last < s.Store.Rev() {
			s.compactions = append(s.compactions, last+1+s.Int64N(s.Store.Rev()-last))
			s.Compact(s.compacted())
		}
	case n < 45 && s.IntN(3) == 0:
		if s.IntN(3) == 0 {
			s.hub.Replace(s.known())
		}
		s.hub.Suspend(nil)
		require.NoError(s.T, s.Store.Close())
		s.write()
		s.Seed(s.compacted())
	case n < 47:
		// A short ring stands for a long history.
		s.hub.ring.clear()
	default:
		s.interject()
	}
}

// followInSteps is Apply with others getting their turn between its steps.
func (s *simulation) followInSteps() {
	changes := s.Write()
	if changes == nil {
		s.Follow()
		return
	}
	s.Floor.Store(max(s.Floor.Load(), changes[0].Rev))
	s.hub.ring.add(changes)
	revision := s.hub.large.of(changes)
	for _, sh := range s.hub.shards {
		settle := func() {}
		for done := false; !done; {
			var next errand
			require.True(s.T, sh.locked(func() {
				if settle(); sh.live.changes != nil && s.IntN(10) == 0 {
					sh.live.previous.allowance = 0
				}
				next, done = sh.fanOut(changes, revision)
			}))
			if settle = func() {}; next != nil {
				settle = next()
			}
			if s.IntN(4) == 0 {
				s.interject()
			}
		}
	}
}

// interject does something that can come at any time.
func (s *simulation) interject() {
	i := s.IntN(len(s.clients))
	c := s.clients[i]
	switch n := s.IntN(58); {
	case n < 8:
		s.create(c)
	case n < 11 && len(c.watches) > 0:
		w := c.watches[s.IntN(len(c.watches))]
		w.cancelling = true
		c.do(func() { c.cancel(w.ID) })
	case n < 15:
		s.askProgress(c)
	case n < 17:
		c.do(func() { c.progress.notifying, c.progress.cursor = true, 0 })
	case n < 40:
		for range 1 + s.IntN(16) {
			s.step(s.hub.shards[s.IntN(len(s.hub.shards))])
		}
	case s.IntN(1+i*i*2) == 0: // Later clients are slower.
		s.receive(c, c.read())
	}
}

func (s *simulation) compacted() int64 { return s.compactions[len(s.compactions)-1] }

func (s *simulation) span() (key, end []byte) {
	i := s.IntN(len(s.keys) - 1)
	_, last := keyspace.Prefix(s.Prefix)
	ends := []string{"", string(last), s.keys[i+1+s.IntN(len(s.keys)-i-1)]}
	return []byte(s.keys[i]), []byte(ends[s.IntN(len(ends))])
}

// mvccEnd turns a range end on the wire into mvcc's.
func mvccEnd(end []byte) []byte {
	switch string(end) {
	case "":
		return nil
	case "\x00":
		return []byte{}
	}
	return end
}

func (s *simulation) write() {
	if s.Prefix != "" && s.IntN(2) == 0 {
		for range 1 << s.IntN(6) {
			s.Commit(func(txn mvcc.TxnWrite) { txn.Put([]byte("outside"), nil, lease.NoLease) })
		}
	}
	s.Commit(func(txn mvcc.TxnWrite) {
		if s.IntN(6) == 0 {
			key, end := s.span()
			txn.DeleteRange(key, mvccEnd(end))
			return
		}
		for _, i := range s.Perm(len(s.keys))[:1+s.IntN(3)] {
			switch n := s.IntN(20); {
			case n < 4:
				txn.DeleteRange([]byte(s.keys[i]), nil)
			case n == 4:
				txn.Put([]byte(s.keys[i]), make([]byte, bufferLimit/6), lease.NoLease)
			default:
				txn.Put([]byte(s.keys[i]), fmt.Append(nil, s.Uint32()), lease.LeaseID(s.IntN(3)))
			}
		}
	})
	if s.IntN(2) == 0 {
		s.Floor.Store(s.Etcd.Rev())
	}
}

func (s *simulation) known() int64 { return max(s.Store.Rev(), s.Floor.Load()) }

func (s *simulation) create(c *simClient) {
	w := &simWatch{Create: wire.Create{ID: int64(len(c.watches) + 1)}, from: s.known() + 1}
	w.Key, w.End = s.span()
	for i, flag := range []wire.Flags{wire.PrevKV, wire.Notify, wire.NoPut, wire.NoDelete} {
		if s.IntN([]int{2, 2, 6, 6}[i]) == 0 {
			w.Flags |= flag
		}
	}
	if s.IntN(3) > 0 {
		oldest := max(1, s.compacted()-2)
		w.Start = oldest + s.Int64N(s.known()+4-oldest)
		w.from = w.Start
	}
	c.watches = append(c.watches, w)
	c.watch(w.Create)
}

func (s *simulation) askProgress(c *simClient) {
	c.askedAt = append(c.askedAt, s.known())
	c.do(c.requestProgress)
}

func (s *simulation) receive(c *simClient, responses []*pb.WatchResponse) {
	for _, resp := range responses {
		rev := resp.Header.Revision
		if resp.WatchId == clientv3.InvalidWatchID {
			// Requests can be dropped, so this answers the oldest or a later one.
			require.NotEmpty(s.T, c.askedAt, "a progress reply that nobody asked for")
			require.GreaterOrEqual(s.T, rev, c.askedAt[0])
			c.askedAt = c.askedAt[1:]
			for _, w := range c.watches {
				if w.acknowledged && !w.ended {
					w.vouch(s.T, rev)
				}
			}
			continue
		}
		w := c.watches[resp.WatchId-1]
		require.NotEqual(s.T, w.acknowledged, resp.Created, "the acknowledgement comes first, and once")
		switch {
		case resp.Created:
			w.acknowledged = true
			require.True(s.T, w.Start != 0 || w.from == rev+1, "a watch from now starts after its header")
		case resp.CancelReason != "":
			require.False(s.T, w.ended)
			w.ended = true
		case resp.CompactRevision != 0:
			require.False(s.T, w.ended)
			require.Contains(s.T, s.compactions, resp.CompactRevision)
			require.Less(s.T, max(w.from, w.told+1), resp.CompactRevision, "the watch needed nothing that was compacted")
			w.ended = true
		case resp.Canceled:
			require.True(s.T, w.cancelling)
			w.ended = true
		default:
			require.False(s.T, w.ended)
			require.True(s.T, len(resp.Events) > 0 || w.Flags&wire.Notify != 0, "a notification that nobody asked for")
			for _, ev := range resp.Events {
				require.Greater(s.T, ev.Kv.ModRevision, w.told, "an earlier response vouched for this revision")
				require.LessOrEqual(s.T, ev.Kv.ModRevision, rev)
			}
			w.events = append(w.events, resp.Events...)
			w.vouch(s.T, rev)
		}
	}
}

// vouch takes a revision after which the client would resume.
func (w *simWatch) vouch(t testing.TB, rev int64) {
	require.GreaterOrEqual(t, rev, max(w.told, w.from-1), "a resume from here would repeat events")
	w.told = rev
}

// settle runs until every watch has started and has had everything.
func (s *simulation) settle() {
	for range 4 {
		s.Commit(func(txn mvcc.TxnWrite) { txn.Put([]byte(s.keys[0]), nil, lease.NoLease) })
	}
	for s.Follow() {
		s.step(s.hub.shards[0])
	}
	for _, c := range s.clients {
		s.askProgress(c)
	}
	for moved := true; moved; {
		s.catchUp()
		moved = slices.ContainsFunc(s.clients, func(c *simClient) bool { return c.woken.Load() })
		for _, c := range s.clients {
			s.receive(c, c.drain())
		}
	}
	require.Zero(s.T, s.hub.Stats().CatchingUp)
}

// compare replays every watch on mvcc's own stream.
func (s *simulation) compare() {
	var watches []*simWatch
	oracle := s.Etcd.NewWatchStream()
	defer oracle.Close()
	for _, c := range s.clients {
		for _, w := range c.watches {
			_, err := oracle.Watch(s.T.Context(), clientv3.AutoWatchID, w.Key, mvccEnd(w.End), w.from, func(ev *mvccpb.Event) bool {
				return w.Flags&map[bool]wire.Flags{true: wire.NoPut, false: wire.NoDelete}[ev.Type == mvccpb.Event_PUT] != 0
			})
			require.NoError(s.T, err)
			watches = append(watches, w)
		}
	}
	owed := make([][]*mvccpb.Event, len(watches))
	poll := time.NewTicker(10 * time.Millisecond)
	defer poll.Stop()
	for synced := false; !synced; {
		select {
		case resp := <-oracle.Chan():
			if synced = resp.WatchID == clientv3.InvalidWatchID; !synced {
				owed[resp.WatchID] = append(owed[resp.WatchID], resp.Events...)
			}
		case <-poll.C:
			oracle.RequestProgressAll()
		}
	}

	for i, w := range watches {
		require.True(s.T, w.ended || w.told == s.Etcd.Rev(), "watch %d: the last progress request had no answer", i)
		require.True(s.T, w.ended || !w.cancelling, "watch %d: the cancel had no answer", i)
		want := slices.DeleteFunc(owed[i], func(ev *mvccpb.Event) bool { return ev.Kv.ModRevision > w.told })
		require.Equal(s.T, len(want), len(w.events), "watch %d: events", i)
		for j, got := range w.events {
			ev := &mvccpb.Event{Type: want[j].Type, Kv: want[j].Kv}
			// As on etcd, what came before a compaction's own revision may be gone.
			if w.Flags&wire.PrevKV != 0 && (got.PrevKv != nil || !slices.Contains(s.compactions, ev.Kv.ModRevision)) {
				ev.PrevKv = s.before(ev.Kv)
			}
			require.True(s.T, proto.Equal(ev, got), "watch %d: %q at revision %d differs", i, ev.Kv.Key, ev.Kv.ModRevision)
		}
	}
}

func (s *simulation) before(kv *mvccpb.KeyValue) *mvccpb.KeyValue {
	result, err := s.Etcd.Range(s.T.Context(), kv.Key, nil, mvcc.RangeOptions{Rev: kv.ModRevision - 1})
	require.NoError(s.T, err)
	if len(result.KVs) == 0 {
		return nil
	}
	return result.KVs[0]
}
