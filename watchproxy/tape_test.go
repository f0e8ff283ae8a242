package watchproxy

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"weak"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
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
	w := newWorld(t)
	clients := make([]*puppet, 3)
	for i := range clients {
		clients[i] = w.connect()
		clients[i].watch(create{key: []byte("k"), id: int64(i)})
	}
	var want []int64
	for range 1000 {
		want = append(want, w.put("k", 256))
	}

	// Whichever gets each event first cannot know that it is shared.
	slices.SortFunc(clients, func(a, b *puppet) int { return a.queued() - b.queued() })
	first, second := *clients[0].entries, *clients[1].entries
	require.Less(t, len(second), fewEntries)
	require.Same(t, &first[len(first)-1].data()[0], &second[len(second)-1].data()[0])
	for _, c := range clients {
		require.Equal(t, want, revisionsOf(t, c.drain()))
	}
}

func TestAStalledStreamDoesNotKeepOtherStreamsTapes(t *testing.T) {
	w := newWorld(t)
	stalled, busy := w.connect(), []*puppet{w.connect(), w.connect()}
	stalled.watch(create{key: []byte("a")})
	stalled.watch(create{key: []byte("b")})
	for _, c := range busy {
		c.watch(create{key: []byte("a"), end: []byte("z")})
	}
	round := func(key string) {
		w.put("x", 1)
		w.put("y", maxTape/5)
		w.put(key, 1)
		for _, c := range busy {
			c.drain()
		}
	}
	round("a")
	require.NotEmpty(t, w.hub.deck[0].data)
	first := weak.Make(&w.hub.deck[0].data[0])
	for range len(w.hub.deck) {
		round("b")
		round("a")
	}
	runtime.GC()
	require.Nil(t, first.Value())
	require.Len(t, revisionsOf(t, stalled.drain()), 1+2*len(w.hub.deck))
}

// Watches on a key and on its prefix get the same payload after different ones.
func TestTapesGiveEachWatchItsOwnEventsAndAreChargedInFull(t *testing.T) {
	w, random := newWorld(t), rand.New(rand.NewPCG(1, 2))
	type client struct {
		*puppet
		watch     create
		got, want []int64
	}
	var clients []*client
	for i := range 9 {
		watches := []create{{key: []byte("a")}, {key: []byte("b")}, {key: []byte("a"), end: []byte("c")}}
		c := &client{puppet: w.connect(), watch: watches[i%len(watches)]}
		c.puppet.watch(c.watch)
		clients = append(clients, c)
	}
	for range 2000 {
		key := []string{"a", "a", "a", "b"}[random.IntN(4)]
		rev := w.put(key, 1<<random.IntN(11))
		for i, c := range clients {
			if c.watch.end != nil || string(c.watch.key) == key {
				c.want = append(c.want, rev)
			}
			if random.IntN(1+10*i) == 0 {
				c.got = append(c.got, revisionsOf(t, c.drain())...)
			}
			held := 0
			for j := range c.queued() {
				held += cap((*c.entries)[j].taped)
			}
			require.LessOrEqual(t, held, c.pending)
		}
	}
	for _, c := range clients {
		require.Equal(t, c.want, append(c.got, revisionsOf(t, c.drain())...))
	}
}
