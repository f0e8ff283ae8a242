package consumers

import (
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/crypto/bcrypt"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const watchConfig = "etcd_watch /config/"

func after(rev int64) string { return fmt.Sprint("/?after=", rev) }

func TestALongPollGivesASnapshotAndThenAllChangesAfterItsCursor(t *testing.T) {
	s := newStore(t)
	w := s.serve(watchConfig)
	_, body := w.get("/")
	require.JSONEq(t, `{"type":"snapshot","revision":1,"cursor":"1-0000000000000000","items":[]}`, body)

	rig.Put(t, s.client, "/config/a", "1")
	s.commit(clientv3.OpPut("/config/b", ""), clientv3.OpDelete("/config/a"))
	require.Equal(t, snapshot(3, putItem("/config/b", "", 3)), w.poll("/"))
	_, body = w.get("/?after=1&timeout=0")
	require.JSONEq(t, `{"type":"change","revision":3,"cursor":"`+w.cursor("/")+`","items":[
		{"op":"put","key":"/config/a","value":"1","revision":2},
		{"op":"put","key":"/config/b","value":"","revision":3},
		{"op":"delete","key":"/config/a","revision":3}]}`, body)
	require.Len(t, w.poll(after(1), "Last-Event-ID", "2").Items, 2, "the header wins")
	require.Len(t, w.poll("/?after=0&key=a").Items, 2)
	require.Len(t, w.poll("/?after=0&prefix=b").Items, 1)

	w.awaitStreams(0)
	waiting := w.getLater(after(3))
	w.awaitStreams(1)
	rig.Put(t, s.client, "/other", "x")
	rig.Put(t, s.client, "/config/c", "2")
	require.Equal(t, change(5, putItem("/config/c", "2", 5)), decode(t, <-waiting))

	rig.Put(t, s.client, "/other", "y")
	require.EqualValues(t, 6, w.poll("/").Revision)
	require.Equal(t, change(6), w.poll("/?after=5&timeout=50ms"))
	require.Equal(t, "snapshot", w.poll(after(1000)).Type, "a cursor from another history")
	w.awaitStreams(0)
}

func TestAnEventStreamGivesASnapshotAndThenOneEventForEachRevision(t *testing.T) {
	s := newStore(t)
	w := s.serve(watchConfig + " {\nheartbeat 100ms\n}")
	rig.Put(t, s.client, "/config/a", "1")
	var streams []*eventStream
	for i := range 20 {
		streams = append(streams, w.events(fmt.Sprint("/?key=", i)))
	}
	live := w.events("/")
	require.Equal(t, snapshot(2, putItem("/config/a", "1", 2)), live.next())
	s.commit(clientv3.OpPut("/config/b", "2"), clientv3.OpPut("/config/7", "3"), clientv3.OpPut("/other", ""))
	rig.Put(t, s.client, "/config/a", "4")
	for _, stream := range []*eventStream{live, w.events(after(0), "Last-Event-ID", "2")} {
		require.Equal(t, change(3, putItem("/config/b", "2", 3), putItem("/config/7", "3", 3)), stream.next())
		require.Equal(t, change(4, putItem("/config/a", "4", 4)), stream.next())
	}
	require.Equal(t, snapshot(2), streams[7].next())
	require.Equal(t, change(3, putItem("/config/7", "3", 3)), streams[7].next())
	require.EqualValues(t, 1, s.Metric("etcd_debugging_mvcc_watcher_total"))

	// A quiet client's cursor keeps up, so that compaction does not overtake it.
	rev := fmt.Sprint(rig.Put(t, s.client, "/other", "x"))
	for _, quiet := range []*eventStream{live, w.events(after(4))} {
		for !strings.HasPrefix(quiet.lastID, rev+"-") {
			m, err := quiet.block()
			require.NoError(t, err)
			require.Nil(t, m)
		}
	}
}

func TestNothingOutsideThePrefixCanBeRead(t *testing.T) {
	s := newStore(t)
	w := s.serve(watchConfig)
	for _, key := range []string{"\x00", "/", "/config", "/config.", "/config0", "/configs/a", "/secret", "secret", "\xff"} {
		rig.Put(t, s.client, key, "hidden")
	}
	last := rig.Put(t, s.client, "/config/\xff\xff", "shown")
	for _, text := range []string{"\x00", "/", "..", "../", "../secret", "/../secret", "%2e%2e/", "\xff", "\xff\xff", "{http.request.uri}", "*"} {
		for _, query := range []string{"key=", "prefix=", "after=0&timeout=0&key=", "after=0&timeout=0&prefix=", "range_end="} {
			status, body := w.get("/secret?" + query + url.QueryEscape(text))
			require.Equal(t, http.StatusOK, status, body)
			require.NotContains(t, body, "hidden")
		}
	}
	require.Len(t, w.poll("/?prefix=%ff").Items, 1)
	require.Equal(t, last, w.events(after(0)).next().Revision)

	for _, query := range []string{
		"key=", "key=a&prefix=a", "key=a&key=b", "key=%zz", "key=" + strings.Repeat("k", 4097),
		"after=x", "after=-1", "after=1.5", "after=1-", "after=1-xyz", "after=9223372036854775807", "timeout=soon", "timeout=-1s", "timeout=2h",
	} {
		for _, accept := range []string{"*/*", "text/event-stream"} {
			status, body := w.get("/?"+query, "Accept", accept)
			require.Equal(t, http.StatusBadRequest, status, "%s: %s", query, body)
		}
	}
	status, _ := w.get(after(1), "Last-Event-ID", "x")
	require.Equal(t, http.StatusBadRequest, status)
}

func TestKeysAndValuesCannotForgeAnEvent(t *testing.T) {
	s := newStore(t)
	w := s.serve(watchConfig)
	stream := w.events("/")
	stream.next()
	const forgery = "\n\nevent: change\nid: 999\ndata: {}\n\n"
	var all []item
	for _, text := range []string{forgery, strings.ReplaceAll(forgery, "\n", "\r"), "\x00\u2028é<&\"\\", "\xff" + forgery} {
		key := fmt.Sprint("/config/", len(all), text)
		want := putItem(key, text, rig.Put(t, s.client, key, text))
		if text[0] == 0xff {
			want = item{Op: "put", KeyBase64: []byte(key), ValueBase64: []byte(text), Revision: want.Revision}
		}
		require.Equal(t, change(want.Revision, want), stream.next())
		all = append(all, want)
	}
	require.Equal(t, all, w.events("/").next().Items)
	require.Equal(t, all, w.poll(after(1)).Items)
}

func TestTheWatchWorksBehindCaddysOwnHandlers(t *testing.T) {
	hash, err := bcrypt.GenerateFromPassword([]byte("hiccup"), bcrypt.MinCost)
	require.NoError(t, err)
	guarded := "log\nencode gzip\nbasic_auth {\n%s " + string(hash) + "\n}\netcd_watch /live /config/\nrespond next"
	bob := "Basic " + base64.StdEncoding.EncodeToString([]byte("bob:hiccup"))
	s := newStore(t)
	w := startWebsite(t, rig.ProxyOptions{
		Endpoints: []string{s.Addr},
		Global:    "servers {\nprotocols h1 h2 h2c\ntimeouts {\nread_body_idle 1s\nwrite_idle 1s\n}\n}",
	}, fmt.Sprintf(guarded, "bob"))
	status, _ := w.get("/live")
	require.Equal(t, http.StatusUnauthorized, status)
	_, body := w.get("/elsewhere", "Authorization", bob)
	require.Equal(t, "next", body)

	var h2c http.Protocols
	h2c.SetUnencryptedHTTP2(true)
	overH2, err := send(t.Context(), &http.Client{Timeout: patience, Transport: &http.Transport{Protocols: &h2c}},
		"http://"+w.addr+"/live", "Authorization", bob, "Accept", "text/event-stream")
	require.NoError(t, err)
	streams := []*eventStream{w.events("/live", "Authorization", bob), eventsOf(t, overH2)}
	require.Equal(t, change(1), w.poll("/live?after=1&timeout=1500ms", "Authorization", bob), "a wait is not a stall")

	w.reload(fmt.Sprintf(guarded, "bob"))
	large := strings.Repeat("v", 10_000)
	rig.Put(t, s.client, "/config/a", large)
	rig.Put(t, s.client, "/config/b", "")
	for _, stream := range streams {
		require.Equal(t, snapshot(1), stream.next())
		require.Equal(t, change(2, putItem("/config/a", large, 2)), stream.next())
		require.Equal(t, change(3, putItem("/config/b", "", 3)), stream.next())
	}
	require.True(t, w.open("/live", "Authorization", bob).unzipped)
	require.Len(t, w.poll("/live", "Authorization", bob).Items, 2)

	w.reload(fmt.Sprintf(guarded, "alice"))
	for _, stream := range streams {
		_, err := stream.tryNext()
		require.ErrorIs(t, err, io.EOF, "a user who was removed")
	}
}

func TestResponsesAndStreamsAreBounded(t *testing.T) {
	s := newStore(t)
	w := s.serve(watchConfig + " {\nmax_response_size 4KiB\nmax_streams 2\n}")
	value := strings.Repeat("v", 1500)
	for i := range 6 {
		rig.Put(t, s.client, fmt.Sprint("/config/", i), value)
	}
	last := s.commit(clientv3.OpPut("/config/x", value), clientv3.OpPut("/config/y", value), clientv3.OpPut("/config/z", value))
	require.Len(t, w.poll("/?key=x").Items, 1)
	var sizes []int
	for cursor := int64(1); cursor < last; {
		m := w.poll(after(cursor))
		cursor, sizes = m.Revision, append(sizes, len(m.Items))
	}
	require.Equal(t, []int{2, 2, 2, 3}, sizes, "a revision is never split")

	w.discardHistory(t, last)
	for _, target := range []string{"/", after(1)} {
		for _, accept := range []string{"*/*", "text/event-stream"} {
			status, body := w.get(target, "Accept", accept)
			require.Equal(t, http.StatusRequestEntityTooLarge, status)
			require.Contains(t, body, "max_response_size")
		}
	}

	w.awaitStreams(0)
	first := w.events(after(last))
	w.events(after(last))
	status, body := w.get("/?key=x")
	require.Equal(t, http.StatusServiceUnavailable, status)
	require.Contains(t, body, "max_streams")
	require.NoError(t, first.body.Close())
	rig.Eventually(t, "the stream's place to be free", func() bool {
		status, _ := w.get("/?key=x")
		return status == http.StatusOK
	})
}

func TestTheWatchOutlastsEtcdsAbsence(t *testing.T) {
	s := newStore(t)
	rig.Put(t, s.client, "/config/a", "1")
	link := rig.NewLink(t, s.Addr)
	link.Cut()
	w := startWebsite(t, rig.ProxyOptions{Endpoints: []string{link.Addr}, Cluster: "member_sync off", NoWait: true}, watchConfig)
	refused := w.getLater("/")
	stream := w.events("/")
	require.Equal(t, "the mirror of etcd is not ready\n", <-refused)
	link.Heal()
	known := snapshot(2, putItem("/config/a", "1", 2))
	require.Equal(t, known, content(stream.next()))

	link.Cut()
	rig.Put(t, s.client, "/config/a", "2")
	rig.Put(t, s.client, "/config/a", "3")
	require.Equal(t, stale(known), w.poll("/"))
	// This client comes from a proxy that is ahead, and must not be taken back.
	require.Equal(t, stale(change(3)), w.poll("/?after=3&timeout=0"))
	ahead, foreign := w.events(after(3)), w.events(after(1000))
	link.Heal()
	latest := putItem("/config/a", "3", 4)
	require.Equal(t, change(3, putItem("/config/a", "2", 3)), content(stream.next()))
	require.Equal(t, change(4, latest), content(ahead.next()))
	require.Equal(t, snapshot(4, latest), content(foreign.next()))
}

func TestAReplacedClusterIsAFreshSnapshotToWatchersAndRoutes(t *testing.T) {
	s := newStore(t)
	rig.Put(t, s.client, "/config/old", backend(t, "old"))
	link := rig.NewLink(t, s.Addr)
	w := startWebsite(t, rig.ProxyOptions{Endpoints: []string{link.Addr}, Cluster: "member_sync off"},
		"etcd_watch /live /config/\n"+routeTo("/config/"))
	stream := w.events("/live")
	stream.next()
	w.awaitBackends("old")

	other, address := rig.StartEtcd(t), backend(t, "new")
	_, err := other.Client().Put(t.Context(), "/config/new", address)
	require.NoError(t, err)
	link.Retarget(other.Addr)
	link.Drop()
	require.Equal(t, snapshot(2, putItem("/config/new", address, 2)), content(stream.next()))
	w.awaitBackends("new")
}

func TestOpenRequestsEndInOrderWhenCaddyExits(t *testing.T) {
	s := newStore(t)
	w := s.serve(watchConfig)
	stream, waiting := w.events(after(1)), w.getLater(after(1))
	w.awaitStreams(2)
	w.reload(watchConfig)
	require.NoError(t, w.Stop())
	require.Equal(t, change(1), decode(t, <-waiting))
	_, err := stream.tryNext()
	require.ErrorIs(t, err, io.EOF)
}

func TestAResumedEventStreamsFirstBlockKeepsTheCursor(t *testing.T) {
	s := newStore(t)
	w := s.serve(watchConfig)
	rig.Put(t, s.client, "/config/a", "1")
	cursor := w.cursor("/")
	resumed := w.events("/", "Last-Event-ID", cursor)
	event, err := resumed.block()
	require.NoError(t, err)
	require.Nil(t, event)
	require.Equal(t, cursor, resumed.lastID)
}
