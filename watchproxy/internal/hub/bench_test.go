package hub

import (
	"fmt"
	"io"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

// A drain is a connection whose responses are encoded and thrown away.
type drain struct{ *Conn }

func newDrain(w *world) drain { return drain{w.hub.Connect(func() {})} }

func (drain) Abort(error)      {}
func (drain) AddWatch() string { return "" }
func (drain) RemoveWatch()     {}
func (drain) Send(entries []wire.Entry, _ bool) {
	_ = wire.Write(io.Discard, upstream.Origin{}, entries)
}

func (d drain) empty() {
	for batch := d.Take(nil); batch != nil; batch = d.Take(batch) {
		batch.Send()
	}
}

func (d drain) open(b *testing.B) *Stream {
	s, err := d.Open(d, Options{Joins: true})
	require.NoError(b, err)
	return s
}

func (d drain) watch(s *Stream, c wire.Create) {
	s.shard.locked(func() { s.create(&c); s.kick() })
	d.empty()
}

func benchKey(i int) []byte { return fmt.Appendf(nil, "/registry/pods/default/%09d", i) }

func BenchmarkCreateAndCancel(b *testing.B) {
	d := newDrain(newWorld(b, 1))
	s := d.open(b)
	for i := range 100_000 {
		d.watch(s, wire.Create{Key: benchKey(i)})
	}
	c := wire.Create{Key: []byte("another"), ID: -2}
	for b.Loop() {
		_, _, _ = s.Create(b.Context(), &c)
		_ = s.Cancel(b.Context(), c.ID)
		s.Flush()
		d.empty()
	}
}

func BenchmarkFanOut(b *testing.B) {
	for _, shape := range []struct {
		name             string
		streams, watches int
		shared           bool
	}{
		{"one of 100,000 keys", 10, 10_000, false},
		{"2,000 streams on one key", 2000, 1, true},
		{"100,000 watches of one key", 1, 100_000, true},
	} {
		b.Run(shape.name, func(b *testing.B) {
			w := newWorld(b, 2)
			d, keys, events := newDrain(w), 0, 1
			for range shape.streams {
				s := d.open(b)
				for range shape.watches {
					if d.watch(s, wire.Create{Key: benchKey(keys)}); !shape.shared {
						keys++
					}
				}
			}
			if shape.shared {
				events = shape.streams * shape.watches
			}
			row, err := proto.Marshal(&mvccpb.KeyValue{Key: benchKey(0), Value: make([]byte, 256)})
			require.NoError(b, err)
			key, rev := benchKey(0), w.Store.Rev()
			for b.Loop() {
				rev++
				w.hub.Apply([]mirror.Change{{Rev: rev, Key: key, Row: row}})
				d.empty()
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*events), "ns/event")
		})
	}
}

func BenchmarkSweep(b *testing.B) {
	const revisions, watches = 20_000, 1000
	w := newWorld(b, 1)
	for i := range revisions {
		w.Put(string(benchKey(i)), 256)
	}
	d := newDrain(w)
	for b.Loop() {
		s := d.open(b)
		for i := range watches {
			start := 1 + i*revisions/watches
			d.watch(s, wire.Create{Key: benchKey(start), Start: int64(start)})
		}
		w.catchUp()
		d.empty()
		s.Close()
	}
	b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*revisions), "ns/revision")
}
