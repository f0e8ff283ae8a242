package hub

import (
	"bytes"
	"encoding/binary"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/goleak"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/hubtest"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m, goleak.IgnoreTopFunction(contain.Spare)) }

const nearHead = ringRevisions

// A world is a hub whose mirror, catch-up loops and clients move only when told.
type world struct {
	*hubtest.World
	hub  *Hub
	used atomic.Int64
	// now moves on by enough for a ride's rest at each step.
	now time.Time
	// settles holds, for each shard, what is left of its last errand.
	settles map[*shard]func()
}

func newWorld(t testing.TB, shards int) *world {
	w := &world{World: hubtest.New(t), now: time.Now(), settles: map[*shard]func(){}}
	w.hub = New(shards, w.Floor.Load)
	w.Sink = w.hub
	w.Seed(0)
	return w
}

// step is one hold of a shard's lock by its catch-up loop, and the errand after it. It
// reports whether there was anything to do.
func (w *world) step(sh *shard) bool {
	var (
		next errand
		idle time.Duration
	)
	w.now = w.now.Add(maxLongRest)
	require.True(w.T, sh.locked(func() {
		if settle := w.settles[sh]; settle != nil {
			settle()
		}
		next, idle = sh.catchUpStep(w.now)
	}))
	if delete(w.settles, sh); next != nil {
		w.settles[sh] = next()
	}
	return idle != never
}

// catchUp does all that can be done until a client reads, and counts the steps.
func (w *world) catchUp() (steps int) {
	for _, sh := range w.hub.shards {
		for w.step(sh) {
			steps++
			require.Less(w.T, steps, 1_000_000, "catching up does not end")
		}
	}
	return steps
}

// A puppet is a client that reads only when told.
type puppet struct {
	*Stream
	t testing.TB
	// woken follows the contract of wake: without it the client takes nothing.
	woken   atomic.Bool
	writing *Batch
	got     []*pb.WatchResponse
	aborted error
	// counted is the watches that the hub has told it of.
	counted int64
}

func (w *world) connect() *puppet {
	p := &puppet{t: w.T}
	var err error
	p.Stream, err = w.hub.Connect(func() { p.woken.Store(true) }).Open(p, Options{Joins: true, Limits: Limits{Used: &w.used}, ProgressInterval: time.Hour})
	require.NoError(w.T, err)
	return p
}

func (p *puppet) Abort(err error) { p.aborted = err }

func (p *puppet) AddWatch() string { p.counted++; return "" }

func (p *puppet) RemoveWatch() {
	p.counted--
	require.Equal(p.t, p.active, p.counted)
}

func (p *puppet) Send(entries []wire.Entry, _ bool) {
	var out bytes.Buffer
	require.NoError(p.t, wire.Write(&out, upstream.Origin{}, entries))
	for p.got = nil; out.Len() > 0; {
		resp := new(pb.WatchResponse)
		require.NoError(p.t, proto.Unmarshal(out.Next(int(binary.BigEndian.Uint32(out.Next(5)[1:]))), resp))
		p.got = append(p.got, resp)
	}
}

// do runs a request as the service would, but for its back-pressure.
func (p *puppet) do(f func()) {
	require.True(p.t, p.shard.locked(func() { f(); p.kick() }))
}

func (p *puppet) watch(c wire.Create) { p.do(func() { p.create(&c) }) }

// read takes one batch, which counts against the buffer until the next read.
func (p *puppet) read() []*pb.WatchResponse {
	if !p.woken.Swap(false) {
		return nil
	}
	if p.writing = p.conn.Take(p.writing); p.writing == nil {
		return nil
	}
	p.woken.Store(true)
	p.writing.Send()
	return p.got
}

func (p *puppet) drain() (responses []*pb.WatchResponse) {
	for p.woken.Load() {
		responses = append(responses, p.read()...)
	}
	return responses
}

// requireEmpty checks that closed streams have left nothing behind.
func (w *world) requireEmpty() {
	require.Zero(w.T, w.used.Load(), "charged against max_watches")
	require.Zero(w.T, w.hub.Stats().Streams)
	for _, sh := range w.hub.shards {
		for lane := range index.Lanes {
			require.Zero(w.T, sh.index.Count(lane))
		}
	}
}
