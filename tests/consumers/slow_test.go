package consumers

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// workTime is what a slow consumer spends on each reply.
const workTime = 200 * time.Millisecond

// A source returns a consumer's next message from w, given its cursor.
type source func(w *website, cursor int64) message

func longPolls(w *website, cursor int64) message { return w.poll(after(cursor)) }

// oneStream reconnects only when it is sent to another proxy, and then drops
// what it had not read.
func oneStream() source {
	var stream *eventStream
	var at *website
	return func(w *website, cursor int64) message {
		if w != at {
			if stream != nil {
				require.NoError(w.t, stream.body.Close())
			}
			at, stream = w, w.events("/", "Last-Event-ID", fmt.Sprint(cursor))
		}
		return stream.next()
	}
}

func eachSource(t *testing.T, test func(*testing.T, source)) {
	t.Parallel()
	t.Run("long poll", func(t *testing.T) { test(t, longPolls) })
	t.Run("event stream", func(t *testing.T) { test(t, oneStream()) })
}

// burst writes n revisions, and returns their changes to /config/.
func (s *store) burst(n int) (items []item) {
	for i := range n {
		key := fmt.Sprint("/config/unit", i)
		rev := s.commit(clientv3.OpPut(key, "start"), clientv3.OpPut("/other", ""), clientv3.OpPut(key+"/gone", ""))
		items = append(items, putItem(key, "start", rev), putItem(key+"/gone", "", rev))
		if i == 0 {
			items = append(items, item{Op: "delete", Key: key + "/gone", Revision: s.commit(clientv3.OpDelete(key + "/gone"))})
		}
	}
	return items
}

func TestASlowConsumerSeesEachChangeOnceAndInOrder(t *testing.T) {
	eachSource(t, func(t *testing.T, next source) {
		s := newStore(t)
		first, second := s.serve(watchConfig), s.serve(watchConfig)
		w, cursor := first, first.poll("/").Revision
		want, got := s.burst(2), []item(nil)
		// Each of these happens while the consumer works on a reply.
		upsets := []func(){
			func() { first.reload(watchConfig) },
			func() { first.reload("header X-Version 2\n" + watchConfig) },
			func() { w = second },
			func() { first.Restart() },
			func() { w = first; second.Kill() },
		}
		for len(got) < len(want) {
			m := next(w, cursor)
			require.Equal(t, "change", m.Type)
			cursor, got = m.Revision, append(got, m.Items...)
			busy := time.After(workTime)
			if len(upsets) > 0 {
				want = append(want, s.burst(1)...)
				upsets[0]()
				want, upsets = append(want, s.burst(1)...), upsets[1:]
			}
			<-busy
		}
		require.Equal(t, want, got)
		require.Empty(t, upsets)
	})
}

func TestABurstBetweenTwoPollsComesInOneReply(t *testing.T) {
	s := newStore(t)
	w := s.serve(watchConfig)
	cursor := w.poll("/").Revision
	want := s.burst(600)
	last := w.poll("/?key=none").Revision
	require.Equal(t, change(last, want...), w.poll(after(cursor)))
}

func TestAConsumerWithACompactedCursorGetsASnapshotAndConverges(t *testing.T) {
	eachSource(t, func(t *testing.T, next source) {
		s := newStore(t)
		w := s.serve(watchConfig)
		cursor := rig.Put(t, s.client, "/config/deleted", "x")
		s.commit(clientv3.OpDelete("/config/deleted"))
		kept := putItem("/config/kept", "1", rig.Put(t, s.client, "/config/kept", "1"))
		w.discardHistory(t, kept.Revision)
		require.Equal(t, snapshot(kept.Revision, kept), next(w, cursor))
		later := putItem("/config/kept", "2", rig.Put(t, s.client, "/config/kept", "2"))
		require.Equal(t, change(later.Revision, later), next(w, kept.Revision))
		require.Equal(t, []item{kept, later}, w.poll(after(kept.Revision-1)).Items, "the oldest cursor that has its history")
	})
}

func TestAStreamThatCompactionOvertakesGetsASnapshot(t *testing.T) {
	s := newStore(t)
	w := s.serve(watchConfig)
	stream := w.events("/")
	cursor := stream.next().Revision
	// JSON makes six bytes of each, so these soon fill every buffer on the way.
	for range 12 {
		rig.Put(t, s.client, "/config/a", string(slices.Repeat([]byte{1}, 512<<10)))
	}
	final := putItem("/config/a", "final", rig.Put(t, s.client, "/config/a", "final"))
	w.discardHistory(t, final.Revision)
	m := stream.next()
	for ; m.Type == "change"; m = stream.next() {
		cursor++
		require.Equal(t, cursor, m.Revision)
		require.Less(t, cursor, final.Revision, "the stream never fell behind")
	}
	require.Equal(t, snapshot(final.Revision, final), m)
}
