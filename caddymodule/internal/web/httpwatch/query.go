package httpwatch

import (
	"errors"
	"fmt"
	"net/url"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

const (
	defaultTimeout = time.Minute
	maxTimeout     = time.Hour
	maxKey         = 4 << 10
)

// A query is what a request asks for.
type query struct {
	watchproxy.Selection
	// sent is the client's cursor, if Resume is set.
	sent    cursor
	timeout time.Duration
}

// parseQuery only ever appends to root, so no request can name a key outside it.
func parseQuery(root, rawQuery, lastEventID string) (q query, err error) {
	params, err := url.ParseQuery(rawQuery)
	if err != nil {
		return q, errors.New("the query is not URL-encoded")
	}
	for _, name := range []string{"key", "prefix", "after", "timeout"} {
		if len(params[name]) > 1 {
			return q, fmt.Errorf("%s is given twice", name)
		}
	}
	key, prefix := params.Get("key"), params.Get("prefix")
	switch {
	case params.Has("key") && params.Has("prefix"):
		return q, errors.New("give key or prefix, not both")
	case len(key)+len(prefix) > maxKey:
		return q, fmt.Errorf("a key or prefix may have %d bytes", maxKey)
	case params.Has("key") && key == "":
		return q, errors.New("key is empty")
	case params.Has("key"):
		q.Key = []byte(root + key)
	default:
		q.Key, q.End = keyspace.Prefix(root + prefix)
	}

	name, after := "after", params.Get("after")
	if lastEventID != "" {
		name, after = "Last-Event-ID", lastEventID
	}
	if after != "" {
		sent, ok := parseCursor(after)
		if !ok {
			return q, fmt.Errorf("%s must be the cursor of an earlier message, or a revision such as 42", name)
		}
		q.sent, q.Resume, q.After = sent, true, sent.revision
	}

	q.timeout = defaultTimeout
	if text := params.Get("timeout"); text != "" {
		if q.timeout, err = time.ParseDuration(text); err != nil {
			q.timeout, err = time.ParseDuration(text + "s")
		}
		if err != nil || q.timeout < 0 || q.timeout > maxTimeout {
			return q, errors.New("timeout must be a duration such as 30s, and at most 1h")
		}
	}
	return q, nil
}
