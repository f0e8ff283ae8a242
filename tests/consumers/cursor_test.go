package consumers

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// cursor returns that of a long poll's reply.
func (w *website) cursor(target string) string {
	w.t.Helper()
	status, body := w.get(target)
	require.Equal(w.t, http.StatusOK, status, body)
	return cursorOf(w.t, body)
}

// backUp returns a function that restores the store to its present state, with the same cluster ID.
func (s *store) backUp() (restore func()) {
	stream, err := s.client.Snapshot(s.t.Context())
	require.NoError(s.t, err)
	data, err := io.ReadAll(stream)
	require.NoError(s.t, err)
	require.NoError(s.t, stream.Close())
	file := filepath.Join(s.t.TempDir(), "backup")
	require.NoError(s.t, os.WriteFile(file, data, 0o600))
	return func() {
		s.Kill()
		s.DataDir = filepath.Join(s.t.TempDir(), "restored")
		peer := "http://" + s.PeerAddr
		out, err := exec.Command(rig.Binary(s.t, "etcdutl"), "snapshot", "restore", file, "--data-dir", s.DataDir,
			"--name", s.Name, "--initial-cluster", s.Name+"="+peer, "--initial-advertise-peer-urls", peer).CombinedOutput()
		require.NoError(s.t, err, "%s", out)
		s.Start()
		s.WaitReady()
		s.client = s.Client()
	}
}

func TestACursorOfAnotherHistoryGetsASnapshot(t *testing.T) {
	s := newStore(t)
	witness := s.serve(watchConfig)
	kept := putItem("/config/kept", "1", rig.Put(t, s.client, "/config/kept", "1"))
	beforeBackup := witness.cursor("/")
	restore := s.backUp()
	// The two histories differ in one value, and end in the same writes.
	write := func(value string) (differing item, last int64) {
		differing = putItem("/config/a", value, rig.Put(t, s.client, "/config/a", value))
		rig.Put(t, s.client, "/config/same", "")
		return differing, rig.Put(t, s.client, "/other", "")
	}
	_, revision := write("lost")
	lost := witness.cursor("/")

	restore()
	rig.Eventually(t, "the proxy to notice the restore", func() bool { return witness.Metric("caddy_etcd_reseeds_total") > 0 })
	differing, _ := write("new")
	later := putItem("/config/z", "", rig.Put(t, s.client, "/config/z", ""))
	same := putItem("/config/same", "", revision-1)
	fresh := snapshot(later.Revision, differing, kept, same, later)
	witness.WaitReady()
	newcomer := s.serve(watchConfig)
	for _, w := range []*website{witness, newcomer} {
		require.Equal(t, fresh, w.poll("/?after="+lost))
		require.Equal(t, fresh, w.events("/", "Last-Event-ID", lost).next())
		require.Equal(t, differing, w.poll("/?after=" + beforeBackup).Items[0], "both histories have this cursor")
	}

	// A revision alone is in doubt on the proxy that saw the restore, until that has handed it out.
	require.Equal(t, fresh, witness.poll(after(revision)))
	require.Equal(t, "change", witness.poll("/?after="+beforeBackup).Type)
	require.Equal(t, change(later.Revision), witness.poll(after(later.Revision)+"&timeout=0"))
}

func TestAClientThatKeepsOnlyRevisionsGoesOnAfterTheClusterIsReplaced(t *testing.T) {
	s := newStore(t)
	link := rig.NewLink(t, s.Addr)
	w := startWebsite(t, rig.ProxyOptions{Endpoints: []string{link.Addr}, Cluster: "member_sync off"}, watchConfig)
	s.burst(5)
	old := w.cursor("/")

	other := rig.StartEtcd(t)
	client := other.Client()
	first := putItem("/config/a", "1", rig.Put(t, client, "/config/a", "1"))
	link.Retarget(other.Addr)
	link.Drop()
	rig.Eventually(t, "the new cluster", func() bool { return w.Metric("caddy_etcd_revision") == 2 && w.Ready() })
	require.Equal(t, snapshot(2, first), w.poll(after(2)))
	for rev := int64(3); rev < 10; rev++ {
		rig.Put(t, client, "/config/a", "more")
		require.Equal(t, change(rev, putItem("/config/a", "more", rev)), w.poll(after(rev-1)))
	}
	require.Equal(t, "snapshot", w.poll("/?after="+old).Type)
}

func TestEveryProxyTakesACursorThatChangesHaveLedTo(t *testing.T) {
	s := newStore(t)
	rig.Put(t, s.client, "/config/large", strings.Repeat("v", 100<<10))
	first := s.serve(watchConfig)
	second := startWebsite(t, rig.ProxyOptions{Endpoints: []string{s.Addr}, Cluster: "mirror_prefix /config/\nhistory 1h"}, watchConfig)
	stream := first.events("/")
	stream.next()
	var cursors []string
	for _, ops := range [][]clientv3.Op{
		{clientv3.OpPut("/config/a", "1"), clientv3.OpPut("/config/b", "1")},
		{clientv3.OpPut("/config/a", "2"), clientv3.OpDelete("/config/b")},
		{clientv3.OpPut("/config/b", "again")},
		{clientv3.OpDelete("/config/", clientv3.WithPrefix())},
	} {
		s.commit(ops...)
		stream.next()
		cursors = append(cursors, stream.lastID)
	}
	last := rig.Put(t, s.client, "/config/last", "")
	want := second.cursor("/")
	rig.Compact(t, second.client, last)
	for _, cursor := range cursors {
		_, body := second.get("/?after=" + cursor)
		require.Equal(t, "change", decode(t, body).Type, cursor)
		require.Equal(t, want, cursorOf(t, body), cursor)
	}
	require.Equal(t, want, second.cursor(after(last-2)), "a revision alone gains a digest")
	require.Equal(t, "snapshot", second.poll(fmt.Sprint("/?key=a&after=", cursors[0])).Type, "the cursor of other keys")
}

func TestRepliesSayThatTheyMayBeOldWhileEtcdIsAway(t *testing.T) {
	s := newStore(t)
	known := putItem("/config/a", "1", rig.Put(t, s.client, "/config/a", "1"))
	w := s.serve(watchConfig + " {\nheartbeat 100ms\n}")
	stream := w.events("/")
	require.Equal(t, snapshot(2, known), stream.next())
	nextEvent := func() message {
		for {
			m, err := stream.block()
			require.NoError(t, err)
			if m != nil {
				return *m
			}
		}
	}
	status := message{Type: "status", Revision: 2, Items: []item{}}

	s.Kill()
	require.Equal(t, stale(status), nextEvent())
	require.Equal(t, stale(snapshot(2, known)), w.poll("/"))
	require.Equal(t, stale(snapshot(2, known)), w.events("/").next())
	require.Equal(t, stale(change(2)), w.poll("/?timeout=0&after="+stream.lastID))

	s.Start()
	require.Equal(t, status, nextEvent())
	require.Equal(t, snapshot(2, known), w.poll("/"))
}
