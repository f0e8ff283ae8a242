package consumers

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// tightWatch has a budget of 32 MiB.
const tightWatch = watchConfig + " {\nmax_response_size 2MiB\n}"

// putBulky writes two keys whose JSON, at six bytes for each, is more than the sockets'
// buffers take. The budget of tightWatch has room for one snapshot of them.
func (s *store) putBulky() {
	for _, key := range []string{"/config/a", "/config/b"} {
		rig.Put(s.t, s.client, key, strings.Repeat("\x01", 1<<20-200))
	}
}

// firstSnapshot may be called from any goroutine.
func (w *website) firstSnapshot(ctx context.Context, target string) (m message, err error) {
	r, err := send(ctx, web, "http://"+w.addr+target, "Accept", "text/event-stream")
	if err != nil {
		return m, err
	}
	defer func() { _ = r.body.Close() }()
	for lines := bufio.NewReader(r.body); ; {
		line, err := lines.ReadString('\n')
		if err != nil {
			return m, err
		}
		if data, ok := strings.CutPrefix(line, "data: "); ok {
			return m, json.Unmarshal([]byte(data), &m)
		}
	}
}

func TestACrowdGetsSnapshotsThatHoldItsOwnWrites(t *testing.T) {
	const clients, bulk = 60, 4
	s := newStore(t)
	w := s.serve(tightWatch)
	for i := range bulk {
		rig.Put(t, s.client, fmt.Sprint("/config/bulk", i), strings.Repeat("v", 100_000))
	}
	crowd, ctx := errgroup.WithContext(t.Context())
	for i := range clients {
		crowd.Go(func() error {
			key := fmt.Sprint("/config/own", i)
			put, err := s.client.Put(ctx, key, "")
			if err != nil {
				return err
			}
			began := time.Now()
			m, err := w.firstSnapshot(ctx, "/")
			// The proxy stops waiting for etcd after a second, which a busy machine can take.
			stale := m.Revision < put.Header.Revision && time.Since(began) < time.Second
			// Each revision has added one key.
			if err == nil && (stale || int64(len(m.Items)) != m.Revision-1) {
				err = fmt.Errorf("after a write at %d came a snapshot of %d keys at %d", put.Header.Revision, len(m.Items), m.Revision)
			}
			return err
		})
		// This one leaves at once.
		crowd.Go(func() error {
			brief, leave := context.WithTimeout(ctx, time.Duration(i)*time.Millisecond)
			defer leave()
			_, _ = w.firstSnapshot(brief, "/")
			return nil
		})
	}
	require.NoError(t, crowd.Wait())
	w.awaitStreams(0)
}

func TestClientsThatStallOnOneSnapshotShareItsMemory(t *testing.T) {
	s := newStore(t)
	w := s.serve(tightWatch)
	s.putBulky()
	var stalled []reply
	for range 20 {
		stalled = append(stalled, w.open("/"))
	}
	for _, r := range []reply{stalled[0], stalled[19]} {
		body, err := r.text()
		require.NoError(t, err)
		require.Len(t, decode(t, body).Items, 2)
	}
}

func TestAClientThatStallsGivesWayToASnapshotThatWaits(t *testing.T) {
	s := newStore(t)
	w := s.serve(tightWatch)
	s.putBulky()
	stalled := w.open("/")
	rev := rig.Put(t, s.client, "/config/small", "1")
	rig.Eventually(t, "a small snapshot to pass", func() bool { return len(w.poll("/?key=small").Items) == 1 })

	waited := w.poll("/")
	require.Equal(t, rev, waited.Revision)
	require.Len(t, waited.Items, 3)
	_, err := stalled.text()
	require.ErrorIs(t, err, io.ErrUnexpectedEOF)
}

func TestClientsThatStallOnChangesCannotHoldMoreThanTheBudget(t *testing.T) {
	s := newStore(t)
	w := s.serve(tightWatch)
	s.putBulky()
	rig.Put(t, s.client, "/config/small", "1")
	rig.Eventually(t, "the mirror to have the keys", func() bool { return len(w.poll("/?key=small").Items) == 1 })
	var stalled []reply
	for r := w.open(after(1)); r.status != http.StatusServiceUnavailable; r = w.open(after(1)) {
		require.Equal(t, http.StatusOK, r.status)
		stalled = append(stalled, r)
		require.LessOrEqual(t, len(stalled), 32)
	}
	require.Len(t, w.poll("/?key=small").Items, 1)
	_, events := w.get(after(1), "Accept", "text/event-stream")
	require.Contains(t, events, "too many large replies")
	require.NotRegexp(t, `id: [^1]`, events, "the cursor must stay where it was")
	require.NoError(t, stalled[0].body.Close())
	rig.Eventually(t, "a large reply to fit again", func() bool { return w.open(after(1)).status == http.StatusOK })
}
