package console

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"golang.org/x/time/rate"

	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/snapshot"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

const (
	maxTails = 8
	// A tail shows tailRate changes a second, with tailValueBytes of each value. It counts the others.
	tailRate       = 50
	tailValueBytes = 256
	// tailCheck is how often the visitor's rights are looked at again.
	tailCheck = 250 * time.Millisecond
	// tailHeartbeat is the longest that a tail is silent.
	tailHeartbeat = 15 * time.Second
)

var errTailOvertaken = refuse(http.StatusServiceUnavailable, "The changes that were next are gone from etcd's history. The tail has to start again.")

// A tailLine is one line of the answer. The first is empty, as is a heartbeat.
type tailLine struct {
	Changes []change `json:"changes,omitempty"`
	// Skipped counts the changes over the rate since the line before.
	Skipped int `json:"skipped,omitempty"`
	// Error says why this is the last line. Status is what a new request would get for that.
	Error  string `json:"error,omitempty"`
	Status int    `json:"status,omitempty"`
}

type change struct {
	Key wireKey `json:"key"`
	version
}

// refusingPool stands in for the snapshot that a Follower takes when its history is gone. A tail has
// no use for one, which might be of a million keys.
func refusingPool() *snapshot.Pool {
	return snapshot.NewPool(snapshot.Options{
		Encode: func(*bufio.Writer, *mvccpb.KeyValue) {}, Budget: budget.New(budget.Small, errTailOvertaken), Limit: 1,
	})
}

// A tail is one request for the changes under a prefix, from now on.
type tail struct {
	gate     *gate
	call     call
	wanted   keyspace.Range
	follower *watchproxy.Follower
	pace     *rate.Limiter

	// within is what etcd let the visitor read at checked.
	within  []keyspace.Range
	checked time.Time
	// line is the next to be sent, and sent is when the last was.
	line tailLine
	sent time.Time
}

func (c *Console) tail(call call) error {
	prefix, err := call.text("prefix")
	if err != nil {
		return err
	}
	release, ok := c.tails.take(call.visitor)
	if !ok {
		return busy(fmt.Sprintf("The console has %d other tails open.", maxTails))
	}
	defer release()
	ctx := call.Context()
	t := &tail{gate: c.gate, call: call, wanted: keyspace.Under(prefix), pace: rate.NewLimiter(tailRate, tailRate)}
	if err := t.check(ctx); err != nil {
		return err
	}
	store, err := c.cluster.Mirror.Latest(ctx)
	if err != nil {
		return err
	}
	if strings.HasPrefix(store.Prefix(), prefix) {
		prefix = store.Prefix()
	}
	key, end := keyspace.Prefix(prefix)
	if !store.Covers(key, end) {
		return errNotMirrored
	}
	t.follower = c.cluster.Watches.FollowEncoded(watchproxy.Selection{Key: key, End: end, Resume: true, After: store.Rev()}, c.noSnapshots)
	defer t.follower.Close()

	defer rpc.Interrupt(ctx, call.w, call.Request.Request)()
	call.w.Header().Set("Content-Type", "application/x-ndjson")
	// A compressor or a buffer on the way would hold lines back.
	call.w.Header().Set("Cache-Control", "no-store, no-transform")
	call.w.Header().Set("X-Accel-Buffering", "no")
	err = t.send()
	for err == nil && ctx.Err() == nil {
		err = t.step(ctx)
	}
	if ctx.Err() == nil {
		why := refusalOf(err)
		t.line = tailLine{Error: why.Message, Status: why.status}
		_ = t.send() // The visitor may have gone.
	}
	return nil
}

// check passes the gate again, as auth may have been turned on or off, or a role taken away.
func (t *tail) check(ctx context.Context) error {
	if time.Since(t.checked) < tailCheck {
		return nil
	}
	v, err := t.gate.admit(t.call.Request)
	if err != nil {
		return err
	}
	t.within, err = t.gate.readable(ctx, v, t.wanted)
	t.checked = time.Now()
	return err
}

// step waits for one revision, or until the rights are due for a check.
func (t *tail) step(ctx context.Context) error {
	brief, cancel := context.WithTimeout(ctx, tailCheck)
	defer cancel()
	update, err := t.follower.Next(brief)
	if update.Snapshot || errors.Is(err, snapshot.ErrTooLarge) {
		return errTailOvertaken
	} else if err != nil && !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	if err := t.check(ctx); err != nil {
		return err
	}
	now := time.Now()
	for _, item := range update.Items {
		key := string(item.Key)
		switch {
		case !slices.ContainsFunc(t.within, func(r keyspace.Range) bool { return r.Holds(key) }):
		case t.pace.AllowN(now, 1):
			value := item.Value[:min(len(item.Value), tailValueBytes)]
			t.line.Changes = append(t.line.Changes, change{wireKey(key), version{Revision: item.Revision, Deleted: item.Deleted, Value: value, Size: len(item.Value)}})
		default:
			t.line.Skipped++
		}
	}
	if quiet := now.Sub(t.sent); len(t.line.Changes) > 0 || t.line.Skipped > 0 && quiet >= tailCheck || quiet >= tailHeartbeat {
		return t.send()
	}
	return nil
}

func (t *tail) send() error {
	if err := json.NewEncoder(t.call.w).Encode(t.line); err != nil {
		return err
	}
	t.line, t.sent = tailLine{}, time.Now()
	return http.NewResponseController(t.call.w).Flush()
}
