package lease

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/authz"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// etcd renews one stream's leases one at a time, as that stream's user. So
	// each identity has several lanes, each with a stream of its own.
	maxLanes = 16
	// laneWindow bounds what is sent ahead of its replies. The rest stays here,
	// where it is dropped if its client leaves.
	laneWindow = 128
	laneIdle   = 30 * time.Second
	// lanePatience is how long a lane waits for any reply before it starts over. A
	// member would go on trying a dead leader for longer than a short lease lasts.
	lanePatience = 2 * time.Second
	// laneHitch is the wait for a reply after which a lane is the last choice.
	laneHitch  = 100 * time.Millisecond
	retryDelay = 100 * time.Millisecond
)

// A renewal is one keep-alive request on its way to etcd.
type renewal struct {
	// ctx is its client stream's. Once that has ended, the request is not sent again.
	ctx context.Context
	id  int64
	// finish is called once, and must not block.
	finish func(*pb.LeaseKeepAliveResponse, error)
}

// A pool carries renewals over a few streams for each identity.
type pool struct {
	up      *upstream.Upstream
	streams atomic.Int64

	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup

	// mu guards lanes, and each lane's queue.
	mu    sync.Mutex
	lanes map[route][]*lane
}

// A route says whose renewals a lane carries.
type route struct {
	token string
	// client is nil if the lane is shared. Otherwise the lane is that stream's
	// alone, and lasts only while it has work.
	client context.Context
}

type lane struct {
	route
	pool *pool
	work wake.Bell
	// queue is in the order of sending. The first sent of it await replies.
	queue []renewal
	sent  int
	// heardAt is when the stream last replied, or had nothing to reply to.
	heardAt time.Time
}

func newPool(up *upstream.Upstream) *pool {
	p := &pool{up: up, lanes: map[route][]*lane{}}
	p.ctx, p.stop = context.WithCancel(context.Background())
	return p
}

func (p *pool) close() {
	p.mu.Lock()
	p.stop()
	p.mu.Unlock()
	p.running.Wait()
}

// renew tries until etcd answers, etcd refuses the identity, or r.ctx ends.
func (p *pool) renew(token string, r renewal) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		r.finish(nil, upstream.ErrUnreachable)
		return
	}
	to := route{token, r.ctx}
	if len(p.lanes[to]) == 0 {
		to.client = nil
	}
	p.enqueue(to, r)
}

// enqueue needs p.mu.
func (p *pool) enqueue(to route, r renewal) {
	var l *lane
	now, lanes := time.Now(), p.lanes[to]
	if len(lanes) > 0 {
		l = slices.MinFunc(lanes, func(a, b *lane) int { return a.load(now) - b.load(now) })
	}
	if l == nil || to.client == nil && l.load(now) >= 2 && len(lanes) < maxLanes {
		l = &lane{route: to, pool: p, work: wake.NewBell()}
		p.lanes[to] = append(lanes, l)
		p.running.Go(l.run)
	}
	if l.queue = append(l.queue, r); len(l.queue) == 1 {
		l.heardAt = now
	}
	l.work.Ring()
}

func (l *lane) load(now time.Time) int {
	if len(l.queue) > 0 && now.Sub(l.heardAt) > laneHitch {
		return len(l.queue) + laneWindow
	}
	return len(l.queue)
}

// refusal returns the error for a client if err is a verdict on its request,
// which a retry would only repeat, and otherwise nil. The codes are those of an
// upstream that is itself a proxy.
func refusal(err error) error {
	if upstream.Denied(err) {
		return authz.Refusal(err)
	}
	if code := status.Code(err); code == codes.PermissionDenied || code == codes.Unauthenticated || code == codes.Unimplemented {
		return err
	}
	return nil
}

func (l *lane) run() {
	for !l.settle() {
		if err := l.stream(); err != nil && refusal(err) == nil {
			l.pool.up.Recheck()
			wake.Sleep(l.pool.ctx, retryDelay)
		}
	}
}

// settle readies the queue for a new stream, and reports whether the lane has
// nothing left to do and is gone.
func (l *lane) settle() bool {
	p := l.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	// etcd answers for a lease that has run out only once it has revoked it, which
	// can take minutes, and its stream stands still meanwhile. Only that lease's
	// client may be kept waiting, and there is no telling which is next.
	split := l.client == nil && l.sent > 0 && time.Since(l.heardAt) > lanePatience && p.up.Fault() == nil
	l.sent, l.heardAt = 0, time.Now()
	l.queue = slices.DeleteFunc(l.queue, func(r renewal) bool {
		if p.ctx.Err() == nil && r.ctx.Err() == nil {
			return false
		}
		r.finish(nil, upstream.ErrUnreachable)
		return true
	})
	if split {
		for _, r := range l.queue {
			p.enqueue(route{l.token, r.ctx}, r)
		}
	} else if len(l.queue) > 0 {
		return false
	}
	if p.lanes[l.route] = slices.DeleteFunc(p.lanes[l.route], func(other *lane) bool { return other == l }); len(p.lanes[l.route]) == 0 {
		delete(p.lanes, l.route)
	}
	return true
}

// stream runs one stream until it fails, stalls or is idle.
func (l *lane) stream() error {
	p := l.pool
	patient, giveUp := context.WithTimeout(p.ctx, lanePatience)
	link, err := p.up.Link(patient)
	giveUp()
	if err != nil {
		return err
	}
	ctx, cancel := link.Bind(p.ctx)
	// The watchdog is apart from the sender, which a frozen member can block.
	var helpers sync.WaitGroup
	defer helpers.Wait()
	defer cancel()
	helpers.Go(func() { l.watch(ctx); cancel() })

	stream, err := pb.NewLeaseClient(link.Callers()).LeaseKeepAlive(upstream.WithToken(ctx, l.token))
	if err != nil {
		return err
	}
	p.streams.Add(1)
	defer p.streams.Add(-1)
	helpers.Go(func() { l.send(ctx, stream) })
	for {
		resp, err := stream.Recv()
		if err != nil {
			// etcd ends the stream at the request that it refuses, and has not
			// looked at those behind it.
			if refused := refusal(err); refused != nil {
				l.reply(nil, refused)
			}
			return err
		}
		l.reply(resp, nil)
	}
}

func (l *lane) watch(ctx context.Context) {
	for wake.Sleep(ctx, lanePatience/4) {
		l.pool.mu.Lock()
		quiet, waiting := time.Since(l.heardAt), len(l.queue) > 0
		l.pool.mu.Unlock()
		if quiet > laneIdle || waiting && quiet > lanePatience || !waiting && l.client != nil {
			return
		}
	}
}

func (l *lane) send(ctx context.Context, stream pb.Lease_LeaseKeepAliveClient) {
	for {
		id, ok := l.next()
		if ok && stream.Send(&pb.LeaseKeepAliveRequest{ID: id}) != nil {
			return
		}
		if !ok {
			select {
			case <-l.work:
			case <-ctx.Done():
				return
			}
		}
	}
}

// next counts a renewal as sent, if there is one to send.
func (l *lane) next() (id int64, ok bool) {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	for l.sent < min(len(l.queue), laneWindow) {
		r := l.queue[l.sent]
		if r.ctx.Err() != nil {
			r.finish(nil, upstream.ErrUnreachable)
			copy(l.queue[1:], l.queue[:l.sent])
			l.shift()
			continue
		}
		l.sent++
		return r.id, true
	}
	return 0, false
}

func (l *lane) shift() {
	l.queue[0] = renewal{}
	l.queue = l.queue[1:]
}

// reply answers the oldest renewal that was sent. grpc-proxy may reply out of
// turn, so a response goes by its ID.
func (l *lane) reply(resp *pb.LeaseKeepAliveResponse, err error) {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	i := slices.IndexFunc(l.queue[:l.sent], func(r renewal) bool { return err != nil || r.id == resp.ID })
	if i < 0 {
		return
	}
	l.queue[i].finish(resp, err)
	copy(l.queue[1:], l.queue[:i])
	l.shift()
	l.sent, l.heardAt = l.sent-1, time.Now()
	if len(l.queue) > l.sent {
		l.work.Ring()
	}
}
