package lease

import (
	"context"
	"errors"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// A lane is a queue of renewals, and the stream that carries them to etcd. Its fields
// are guarded by its pool's lock.
type lane struct {
	route
	pool *pool
	work wake.Bell
	// queue is in the order of sending. The first sent of it await replies.
	queue []renewal
	sent  int
	// heardAt is when the stream last replied, or had nothing to reply to, and term is
	// the raft term then.
	heardAt time.Time
	term    uint64
	// blocked is whether one client's renewal holds up those of others.
	blocked bool
}

// errUnused ends a stream that had nothing to carry, which says nothing of the member.
var errUnused = errors.New("the lane has no renewals")

func (l *lane) idle() bool {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	return len(l.queue) == 0
}

func (l *lane) heard() { l.heardAt, l.term = time.Now(), l.pool.up.Origin().Term }

func (l *lane) load(now time.Time) int {
	if len(l.queue) > 0 && now.Sub(l.heardAt) > laneHitch {
		return len(l.queue) + laneWindow
	}
	return len(l.queue)
}

func (l *lane) run() {
	defer contain.Handle(l.abandon)
	for retry := wake.NewBackoff(minRetry, maxRetry); !l.settle(); {
		switch err := l.stream(); {
		case l.willLogIn(err):
			retry.Sleep(l.pool.ctx)
		case refusal(err) != nil:
			retry.Reset()
		case errors.Is(err, errUnused):
		case status.Code(err) == codes.ResourceExhausted, status.Code(err) == codes.FailedPrecondition, upstream.Is(err, rpctypes.ErrGRPCNotSupportedForLearner), errors.Is(err, contain.ErrPanic):
			l.abandon(err)
		case errors.Is(err, upstream.ErrStopped):
			l.abandon(upstream.ErrUnreachable)
		default:
			l.pool.up.Recheck()
			retry.Sleep(l.pool.ctx)
		}
	}
}

// willLogIn reports whether err is about a token that the proxy keeps itself, and will replace.
func (l *lane) willLogIn(err error) bool {
	return l.who.LogsIn() && upstream.Stale(err)
}

// abandon fails every renewal, when no stream is to be had.
func (l *lane) abandon(err error) {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	l.pool.withdraw(l)
	for _, r := range l.queue {
		r.finish(nil, err)
	}
	l.queue, l.sent = nil, 0
}

// settle readies the queue for a new stream, and reports whether the lane has
// nothing left to do and is gone.
func (l *lane) settle() bool {
	p := l.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	l.sent = 0
	l.heard()
	l.queue = slices.DeleteFunc(l.queue, func(r renewal) bool {
		if p.ctx.Err() == nil && r.ctx.Err() == nil {
			return false
		}
		r.finish(nil, upstream.ErrUnreachable)
		return true
	})
	if l.blocked {
		l.disperse()
	}
	if len(l.queue) > 0 {
		return false
	}
	p.withdraw(l)
	return true
}

// disperse gives each renewal that is not on its way to a lane of its own client.
func (l *lane) disperse() {
	unsent := slices.Clone(l.queue[l.sent:])
	l.queue = slices.Delete(l.queue, l.sent, len(l.queue))
	for _, r := range unsent {
		l.pool.enqueue(route{l.who, r.ctx}, r)
	}
}

// stream runs one stream until it fails, or is of no more use.
func (l *lane) stream() error {
	p := l.pool
	patient, giveUp := context.WithTimeout(p.ctx, lanePatience)
	link, err := p.up.Link(patient)
	giveUp()
	if err != nil {
		return err
	}
	ctx, cancel := link.Bind(p.ctx)
	// The reviewer is apart from the sender, which a frozen member can block.
	var helpers contain.Group
	defer helpers.Wait()
	defer cancel()
	help := func(f func()) {
		helpers.Go(func() {
			defer contain.Handle(func(err error) { cancel(); l.abandon(err) })
			f()
		})
	}
	help(func() {
		for keep := true; keep; {
			keep = wake.Sleep(ctx, lanePatience/4) && l.review()
		}
		cancel()
	})

	stream, err := pb.NewLeaseClient(p.up.Callers()).LeaseKeepAlive(l.who.On(ctx))
	if refused := refusal(err); refused != nil {
		l.abandon(refused) // It is an identity's password that has been refused.
	}
	if err != nil {
		return err
	}
	p.streams.Add(1)
	defer p.streams.Add(-1)
	help(func() { l.send(ctx, stream) })
	for {
		resp, err := stream.Recv()
		if err != nil {
			// etcd ends the stream at the request that it refuses, and has not
			// looked at those behind it.
			if refused := refusal(err); refused != nil && !l.willLogIn(err) {
				l.reply(nil, refused)
			}
			if ctx.Err() != nil && l.idle() {
				return errUnused
			}
			return err
		}
		l.reply(resp, nil)
	}
}

// review reports whether the stream is worth keeping.
//
// A reply may be late for three reasons. The cluster may be slow, and then a new try
// would only take as long again. The member may be asking a leader that has died, which
// it does for longer than a short lease lasts; a new term shows that. Or the lease has
// run out: etcd answers for it only once it has revoked it, which can take minutes, and
// the stream stands still meanwhile. Only that lease's client may be kept waiting, so a
// stream that stands still while the member serves is no longer shared.
func (l *lane) review() bool {
	p := l.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	switch quiet := time.Since(l.heardAt); {
	case len(l.queue) == 0:
		return l.client == nil && quiet < laneIdle && (len(p.lanes) <= crowd || quiet < crowdedIdle)
	case quiet < lanePatience:
		return true
	case l.queue[0].ctx.Err() != nil, l.term != p.up.Origin().Term:
		return false
	case l.client != nil, l.sent == 0, !p.up.ServedSince(l.heardAt):
		return true
	}
	first := l.queue[0].ctx
	l.blocked = slices.ContainsFunc(l.queue[:l.sent], func(r renewal) bool { return r.ctx != first })
	if l.blocked {
		// What etcd has been sent it would renew in the end, long after it was asked for.
		return false
	}
	p.withdraw(l)
	l.client = first
	p.lanes[l.route] = append(p.lanes[l.route], l)
	l.disperse()
	return true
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
	l.sent--
	l.heard()
	if len(l.queue) > l.sent {
		l.work.Ring()
	}
}
