package hub

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"weak"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

// revisionsOf lists the events' revisions, and checks that each response's header
// is that of its last event.
func revisionsOf(t *testing.T, responses []*pb.WatchResponse) (revs []int64) {
	for _, resp := range responses {
		for _, ev := range resp.Events {
			revs = append(revs, ev.Kv.ModRevision)
		}
		if len(resp.Events) > 0 {
			require.Equal(t, revs[len(revs)-1], resp.Header.Revision)
		}
	}
	return revs
}

func TestStreamsThatAreBackedUpShareOneCopy(t *testing.T) {
	w := newWorld(t, 1)
	clients := make([]*puppet, 3)
	for i := range clients {
		clients[i] = w.connect()
		clients[i].watch(wire.Create{Key: []byte("k"), ID: int64(i)})
	}
	var want []int64
	for range 1000 {
		want = append(want, w.Put("k", 256))
	}

	// Whichever gets each event first cannot know that it is shared.
	slices.SortFunc(clients, func(a, b *puppet) int { return len(a.last.entries) - len(b.last.entries) })
	first, second := clients[0].last.entries, clients[1].last.entries
	require.Less(t, len(second), 16)
	require.Same(t, &first[len(first)-1].Taped[0], &second[len(second)-1].Taped[0])
	for _, c := range clients {
		require.Equal(t, want, revisionsOf(t, c.drain()))
	}
}

func TestAStalledStreamDoesNotKeepOtherStreamsTapes(t *testing.T) {
	w := newWorld(t, 1)
	stalled, busy := w.connect(), []*puppet{w.connect(), w.connect()}
	stalled.watch(wire.Create{Key: []byte("a")})
	stalled.watch(wire.Create{Key: []byte("b")})
	for _, c := range busy {
		c.watch(wire.Create{Key: []byte("a"), End: []byte("z")})
	}
	round := func(key string) {
		w.Put("x", 1)
		w.Put("y", maxTape/5)
		w.Put(key, 1)
		for _, c := range busy {
			c.drain()
		}
	}
	round("a")
	require.NotEmpty(t, w.hub.shards[0].deck.tapes[0].data)
	first := weak.Make(&w.hub.shards[0].deck.tapes[0].data[0])
	for range len(w.hub.shards[0].deck.tapes) {
		round("b")
		round("a")
	}
	runtime.GC()
	require.Nil(t, first.Value())
	require.Len(t, revisionsOf(t, stalled.drain()), 1+2*len(w.hub.shards[0].deck.tapes))
}

// Watches on a key and on its prefix get the same payload after different ones.
func TestTapesGiveEachWatchItsOwnEventsAndAreChargedInFull(t *testing.T) {
	w, random := newWorld(t, 1), rand.New(rand.NewPCG(1, 2))
	type client struct {
		*puppet
		watch     wire.Create
		got, want []int64
	}
	var clients []*client
	for i := range 9 {
		watches := []wire.Create{{Key: []byte("a")}, {Key: []byte("b")}, {Key: []byte("a"), End: []byte("c")}}
		c := &client{puppet: w.connect(), watch: watches[i%len(watches)]}
		c.puppet.watch(c.watch)
		clients = append(clients, c)
	}
	for range 2000 {
		key := []string{"a", "a", "a", "b"}[random.IntN(4)]
		rev := w.Put(key, 1<<random.IntN(11))
		for i, c := range clients {
			if c.watch.End != nil || string(c.watch.Key) == key {
				c.want = append(c.want, rev)
			}
			if random.IntN(1+10*i) == 0 {
				c.got = append(c.got, revisionsOf(t, c.drain())...)
			}
			held := 0
			for b := c.first; b != nil; b = b.next {
				for _, e := range b.entries {
					held += cap(e.Taped)
				}
			}
			require.LessOrEqual(t, held, c.pending)
		}
	}
	for _, c := range clients {
		require.Equal(t, c.want, append(c.got, revisionsOf(t, c.drain())...))
	}
}
