package watchproxy

import (
	"math/rand/v2"
	"testing"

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
	first, second := w.connect(), w.connect()
	first.watch(create{key: []byte("k")})
	second.watch(create{key: []byte("k"), id: 7})
	var want []int64
	for range 1000 {
		want = append(want, w.put("k", 256))
	}

	require.Less(t, first.queued(), fewEntries)
	a, b := (*first.entries)[first.queued()-1].data(), (*second.entries)[second.queued()-1].data()
	require.Same(t, &a[0], &b[0])
	require.Equal(t, want, revisionsOf(t, first.drain()))
	require.Equal(t, want, revisionsOf(t, second.drain()))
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
				if e := (*c.entries)[j]; e.span > 0 {
					held += cap(e.payload.tape)
				}
			}
			require.LessOrEqual(t, held, c.pending)
		}
	}
	for _, c := range clients {
		require.Equal(t, c.want, append(c.got, revisionsOf(t, c.drain())...))
	}
}
