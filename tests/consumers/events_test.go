package consumers

import (
	"bufio"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

type message struct {
	Type     string
	Revision int64
	Items    []item
	Stale    bool
}

type item struct {
	Op, Key, Value string
	KeyBase64      []byte `json:"key_base64"`
	ValueBase64    []byte `json:"value_base64"`
	Revision       int64
}

func putItem(key, value string, rev int64) item {
	return item{Op: "put", Key: key, Value: value, Revision: rev}
}

func snapshot(rev int64, items ...item) message {
	return message{Type: "snapshot", Revision: rev, Items: append([]item{}, items...)}
}

func change(rev int64, items ...item) message {
	return message{Type: "change", Revision: rev, Items: append([]item{}, items...)}
}

func stale(m message) message {
	m.Stale = true
	return m
}

// content is for a message that may come just before the proxy counts as ready again.
func content(m message) message {
	m.Stale = false
	return m
}

func cursorOf(t *testing.T, text string) string {
	t.Helper()
	var m struct{ Cursor string }
	require.NoError(t, json.Unmarshal([]byte(text), &m), text)
	return m.Cursor
}

func decode(t *testing.T, text string) (m message) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(text), &m), text)
	return m
}

func (w *website) poll(target string, headers ...string) message {
	w.t.Helper()
	status, body := w.get(target, headers...)
	require.Equal(w.t, http.StatusOK, status, body)
	return decode(w.t, body)
}

// An eventStream reads server-sent events as the HTML standard says to.
type eventStream struct {
	reply
	t     *testing.T
	lines *bufio.Reader
	// lastID is what a browser would send as Last-Event-ID.
	lastID string
}

func (w *website) events(target string, headers ...string) *eventStream {
	w.t.Helper()
	return eventsOf(w.t, w.open(target, append(headers, "Accept", "text/event-stream")...))
}

func eventsOf(t *testing.T, r reply) *eventStream {
	t.Helper()
	require.Equal(t, http.StatusOK, r.status)
	require.Equal(t, "text/event-stream", r.header.Get("Content-Type"))
	return &eventStream{reply: r, t: t, lines: bufio.NewReader(r.body)}
}

// block reads up to a blank line. The message is nil for a heartbeat.
func (s *eventStream) block() (*message, error) {
	s.t.Helper()
	fields := map[string]string{}
	for {
		line, err := s.lines.ReadString('\n')
		if err != nil {
			return nil, err
		}
		if line == "\n" {
			break
		}
		require.NotContains(s.t, line, "\r", "a browser would end the line there")
		name, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), ": ")
		require.Contains(s.t, []string{"", "retry", "event", "id", "data"}, name)
		require.NotContains(s.t, fields, name)
		fields[name] = value
	}
	if id, ok := fields["id"]; ok {
		s.lastID = id
	}
	if fields["data"] == "" {
		return nil, nil
	}
	m := decode(s.t, fields["data"])
	require.Equal(s.t, m.Type, fields["event"])
	require.Equal(s.t, cursorOf(s.t, fields["data"]), fields["id"])
	require.Regexp(s.t, fmt.Sprintf(`^%d\b`, m.Revision), fields["id"])
	return &m, nil
}

// tryNext passes over heartbeats and status events.
func (s *eventStream) tryNext() (message, error) {
	s.t.Helper()
	for {
		if m, err := s.block(); err != nil {
			return message{}, err
		} else if m != nil && m.Type != "status" {
			return *m, nil
		}
	}
}

func (s *eventStream) next() message {
	s.t.Helper()
	m, err := s.tryNext()
	require.NoError(s.t, err)
	return m
}
