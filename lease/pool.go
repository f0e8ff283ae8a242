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
	"github.com/caddyetcd/caddy-etcd/internal/contain"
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
	// A lane that has nothing to do keeps its stream for laneIdle, or for crowdedIdle if more than
	// crowd credentials have lanes. A million logins then cost etcd a stream for each renewal, and
	// not a million that stand open.
	laneIdle    = 30 * time.Second
	crowdedIdle = 100 * time.Millisecond
	crowd       = 256
	// lanePatience is how long a lane waits for any reply before it asks why; see
	// review.
	lanePatience = time.Second
	// laneHitch is the wait for a reply after which a lane is the last choice.
	laneHitch = 100 * time.Millisecond

	// The pauses are short, since a holder's lease is running out meanwhile.
	minRetry = 50 * time.Millisecond
	maxRetry = 200 * time.Millisecond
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
	running contain.Group

	// mu guards lanes, and each lane's queue.
	mu    sync.Mutex
	lanes map[route][]*lane
}

// A route says whose renewals a lane carries.
type route struct {
	who upstream.Credential
	// client is nil if the lane is shared. Otherwise the lane is that stream's
	// alone, and lasts only while it has work.
	client context.Context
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
func (p *pool) renew(who upstream.Credential, r renewal) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		r.finish(nil, upstream.ErrUnreachable)
		return
	}
	to := route{who, r.ctx}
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
		l.heard()
	}
	l.work.Ring()
}

// withdraw keeps further renewals from a lane. It needs p.mu.
func (p *pool) withdraw(l *lane) {
	p.lanes[l.route] = slices.DeleteFunc(p.lanes[l.route], func(other *lane) bool { return other == l })
	if len(p.lanes[l.route]) == 0 {
		delete(p.lanes, l.route)
	}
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
