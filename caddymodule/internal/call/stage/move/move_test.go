package move

import (
	"context"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
	"github.com/caddyetcd/caddy-etcd/internal/moving"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// A scene is one handler, whose etcd is lost at lostAt. Its clients each have a connection.
type scene struct {
	t       *testing.T
	handler moving.Handler
	lostAt  time.Time
}

type client struct {
	net.Conn
	grpc.ClientConnInterface
	conn *moving.Connection
	// endedAt has the end of each stream.
	endedAt chan time.Time
}

func (*client) GoAway() {}

func (s *scene) lostFor() time.Duration {
	if s.lostAt.IsZero() {
		return 0
	}
	return time.Since(s.lostAt)
}

// A service consumes streams. Its leases are always overdue.
type (
	service  struct{}
	renewing struct{ service }
)

func (service) Receive([]byte) error { return nil }
func (service) Drained(bool)         {}
func (service) Close(error)          {}
func (renewing) Overdue() bool       { return true }

func (s *scene) connect() *client {
	c := &client{endedAt: make(chan time.Time, 1)}
	c.conn = moving.Open(c)
	s.t.Cleanup(func() { moving.Closed(c) })
	c.ClientConnInterface = (&calltest.Bench{Moving: c.conn}).Conn(func(_ context.Context, c *call.Call) (*call.Reply, error) {
		switch c.Method.Path {
		case pb.Watch_Watch_FullMethodName:
			c.Stream.Consume(service{})
		case pb.Lease_LeaseKeepAlive_FullMethodName:
			c.Stream.Consume(renewing{})
		default:
			return nil, upstream.ErrUnreachable
		}
		return nil, nil
	}, Stage{Handler: &s.handler, LostFor: s.lostFor})
	return c
}

func (s *scene) open(method string) *client {
	c := s.connect()
	stream, err := c.NewStream(s.t.Context(), &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	require.NoError(s.t, err)
	go func() {
		_ = stream.RecvMsg(new(pb.WatchResponse)) // It gets nothing but its end.
		c.endedAt <- time.Now()
	}()
	synctest.Wait()
	return c
}

func bubble(t *testing.T, test func(*scene)) {
	synctest.Test(t, func(t *testing.T) { test(&scene{t: t}) })
}

// requireSpread requires streams to end within a time after began, and in each tenth of that time some.
func requireSpread(t *testing.T, clients []*client, began time.Time, from, to time.Duration) {
	var tenths [10]int
	for _, c := range clients {
		after := (<-c.endedAt).Sub(began)
		require.True(t, from <= after && after <= to && c.conn.Leaving(), after)
		tenths[min(9, 10*(after-from)/(to-from))]++
	}
	for _, n := range tenths {
		require.InDelta(t, len(clients)/10, n, float64(len(clients)/15), tenths)
	}
}

func (s *scene) fleet() (clients []*client) {
	for range 2000 {
		clients = append(clients, s.open(pb.Watch_Watch_FullMethodName))
	}
	return clients
}

func every(*moving.Connection) bool { return true }

func TestADrainIsSpreadOverTheDelay(t *testing.T) {
	bubble(t, func(s *scene) {
		clients, began := s.fleet(), time.Now()
		moving.Drain(30*time.Second, every)
		requireSpread(s.t, clients, began, 10*time.Second, 27*time.Second)
	})
}

func TestConnectionsThatCameTogetherDoNotAgeTogether(t *testing.T) {
	bubble(t, func(s *scene) {
		clients, began := s.fleet(), time.Now()
		go moving.LimitAge(s.t.Context(), time.Hour, every)
		requireSpread(s.t, clients, began, 45*time.Minute, time.Hour)
	})
}

func TestLeasesAreShedAtOnceAndWatchesAfterAWhile(t *testing.T) {
	bubble(t, func(s *scene) {
		watchers, holder := s.fleet(), s.open(pb.Lease_LeaseKeepAlive_FullMethodName)
		time.Sleep(time.Minute)
		s.lostAt = time.Now()
		go s.handler.Shed(s.t.Context(), 15*time.Second, s.lostFor)
		require.Equal(s.t, time.Second, (<-holder.endedAt).Sub(s.lostAt))
		requireSpread(s.t, watchers, s.lostAt, 15*time.Second, 18*time.Second)
	})
}

func TestAConnectionThatIsDueForItsAgeIsShedAllTheSame(t *testing.T) {
	bubble(t, func(s *scene) {
		watchers := s.fleet()
		time.Sleep(time.Hour)
		ageing, reload := context.WithCancel(s.t.Context())
		go moving.LimitAge(ageing, time.Hour, every)
		synctest.Wait()
		reload()
		time.Sleep(time.Minute)
		s.lostAt = time.Now()
		go s.handler.Shed(s.t.Context(), 15*time.Second, s.lostFor)
		requireSpread(s.t, watchers, s.lostAt, 15*time.Second, 18*time.Second)
	})
}

func TestAnOverdueLeaseIsShedFromAConnectionThatMayStay(t *testing.T) {
	bubble(t, func(s *scene) {
		s.lostAt = time.Now().Add(-time.Minute)
		go s.handler.Shed(s.t.Context(), 15*time.Second, s.lostFor)
		began, holder := time.Now(), s.open(pb.Lease_LeaseKeepAlive_FullMethodName)
		require.Less(s.t, (<-holder.endedAt).Sub(began), time.Second)
		require.False(s.t, holder.conn.Leaving())
	})
}

func TestALongOutageCostsAClientFewConnections(t *testing.T) {
	bubble(t, func(s *scene) {
		c, connections := s.connect(), 1
		fail := func() {
			_, err := pb.NewKVClient(c).Range(s.t.Context(), new(pb.RangeRequest))
			require.ErrorIs(s.t, err, upstream.ErrUnreachable)
		}
		time.Sleep(time.Minute)
		fail()
		require.False(s.t, c.conn.Leaving(), "etcd is there")

		for s.lostAt = time.Now(); s.lostFor() < 10*time.Minute; time.Sleep(100 * time.Millisecond) {
			fail()
			if c.conn.Leaving() {
				c, connections = s.connect(), connections+1
			}
		}
		require.Equal(s.t, 7, connections)
	})
}
