package lease

import (
	"container/list"
	"context"
	"errors"
	"math"
	"slices"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/authz"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// baseIdle is how long an idle worker keeps its stream, if it is within its queue's limit.
	baseIdle = 30 * time.Second
	// crowdedIdle is that while more than crowd credentials have workers. A million logins then cost
	// etcd a stream for each renewal, and not a million that stand open.
	crowdedIdle = 100 * time.Millisecond
	crowd       = 256
	// identityCrowd is that for an identity, of which there are only as many as the config or the
	// connections to etcd allow. It leaves some of those to other calls.
	identityCrowd = upstream.MaxCertified * 3 / 4

	// crowdedBeat is when a crowd of identities send their renewals. Each has its own connection, and
	// waking up is most of what a lone request costs etcd, so they go together.
	crowdedBeat = 50 * time.Millisecond

	// patience is between looks at a batch whose replies are late, or that has no member to go to.
	patience = 500 * time.Millisecond
	// The pauses are short, since a holder's lease is running out meanwhile.
	minRetry = 50 * time.Millisecond
	maxRetry = 200 * time.Millisecond
)

// errUnneeded ends a stream that is idle, or not on the best way. That says nothing of the member.
var errUnneeded = errors.New("the stream is not needed")

// A worker is a goroutine that keeps one stream to etcd, and carries one batch at a time on it.
// It keeps a batch from one stream to the next, until that is answered or its holder has left.
type worker struct {
	queue *queue
	work  wake.Bell

	// holder is nil while the worker is idle. batch is its renewals that have no reply yet.
	holder *holder
	batch  []renewal
	// term is the raft term in which the last try at the batch began.
	term uint64
	// sentAt is when that was, until the first reply, and busy how many workers were then busy.
	sentAt time.Time
	busy   int
	// place is where it is among the idle, and idleSince since when.
	place     *list.Element
	idleSince time.Time
}

func (q *queue) startWorker() *worker {
	w := &worker{queue: q, work: wake.NewBell()}
	q.workers++
	q.pool.running.Go(w.run)
	return w
}

// assign needs the pool's lock.
func (w *worker) assign(h *holder) {
	w.holder, w.batch, w.term = h, h.takeBatch(), w.queue.pool.up.Origin().Term
	w.work.Ring()
}

// releaseLocked ends a batch, whose unanswered renewals get err. The worker may then have another.
func (w *worker) releaseLocked(err error) {
	q, h := w.queue, w.holder
	fail(w.batch, err)
	h.batches--
	w.holder, w.batch = nil, nil
	w.place, w.idleSince = q.idle.PushBack(w), time.Now()
	q.enter(h)
	q.dispatch()
}

func (w *worker) run() {
	p := w.queue.pool
	for retry := wake.NewBackoff(minRetry, maxRetry); !w.retire(); {
		err := contain.Do(func() error { return w.serve(&retry) })
		switch final := w.finalError(err); {
		case errors.Is(err, errUnneeded):
		case final != nil:
			w.abandon(final)
		default:
			p.up.Recheck()
			retry.Sleep(p.ctx)
		}
	}
}

// retire drops what nobody waits for. If that leaves no batch, it takes the worker off its queue
// and reports true.
func (w *worker) retire() bool {
	q, p := w.queue, w.queue.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	for w.holder != nil && (w.holder.ctx.Err() != nil || p.ctx.Err() != nil) {
		w.releaseLocked(upstream.ErrUnreachable)
	}
	if w.holder != nil {
		return false
	}
	q.idle.Remove(w.place)
	q.workers--
	if q.workers == 0 {
		delete(p.queues, q.who)
	}
	return true
}

func (w *worker) abandon(err error) {
	w.queue.pool.mu.Lock()
	defer w.queue.pool.mu.Unlock()
	if w.holder != nil {
		w.releaseLocked(err)
	}
}

// finalError returns what the holder is told of a stream's end, or nil if another try may succeed.
func (w *worker) finalError(err error) error {
	code := status.Code(err)
	switch {
	case w.queue.who.LogsIn() && upstream.Stale(err):
		return nil // The token is one that the proxy keeps, and will replace.
	case errors.Is(err, upstream.ErrStopped):
		return upstream.ErrUnreachable
	case refusal(err) != nil:
		return refusal(err)
	case code == codes.ResourceExhausted, code == codes.FailedPrecondition:
		return err
	case upstream.Is(err, rpctypes.ErrGRPCNotSupportedForLearner), errors.Is(err, contain.ErrPanic):
		return err
	}
	return nil
}

// refusal returns the error for a client if err is etcd's judgment of its request, and otherwise
// nil. The codes are those of an upstream that is itself a proxy.
func refusal(err error) error {
	if upstream.Denied(err) {
		return authz.Refusal(err)
	}
	if code := status.Code(err); code == codes.PermissionDenied || code == codes.Unauthenticated || code == codes.Unimplemented {
		return err
	}
	return nil
}

// serve opens a stream, and carries batches on it until it fails or is not needed.
func (w *worker) serve(retry *wake.Backoff) (err error) {
	p := w.queue.pool
	patient, giveUp := context.WithTimeout(p.ctx, patience)
	link, err := p.up.Link(patient)
	giveUp()
	if err != nil {
		return err
	}
	ctx, cancel := link.Bind(p.ctx)
	defer cancel()
	conn, shortcut := p.up.Callers(), p.shortcutFor(w.queue.who)
	if shortcut != nil {
		conn = shortcut.Callers()
		defer func() {
			// Its connection is never dialled again, so another try would fail too.
			if status.Code(err) == codes.Unavailable {
				shortcut.close()
			}
		}()
	}
	var opened atomic.Bool
	var watchdog *time.Timer
	watchdog = contain.After(math.MaxInt64, func() {
		switch busy, futile := w.examine(); {
		case futile:
			cancel()
		case !busy || ctx.Err() != nil:
		case shortcut != nil && (!opened.Load() || shortcut.quietFor() >= patience):
			shortcut.close()
		default:
			watchdog.Reset(patience)
		}
	})
	defer watchdog.Stop()

	watchdog.Reset(patience)
	stream, err := pb.NewLeaseClient(conn).LeaseKeepAlive(w.queue.who.On(ctx))
	if err != nil {
		return err
	}
	opened.Store(true)
	p.streams.Add(1)
	defer p.streams.Add(-1)
	for {
		ids := w.await(ctx)
		if len(ids) == 0 || shortcut != p.shortcutFor(w.queue.who) {
			return errUnneeded
		}
		if p.streams.Load() > crowd && w.queue.who.User() != "" {
			time.Sleep(time.Until(time.Now().Truncate(crowdedBeat).Add(crowdedBeat)))
		}
		watchdog.Reset(patience)
		if err := w.carry(stream, ids); err != nil {
			return err
		}
		if shortcut != nil {
			shortcut.heard()
		}
		retry.Reset()
	}
}

// examine says whether replies are awaited, and whether that is of no use. A cluster that is merely
// slow would take as long over another try. But a member goes on asking a leader that has died for
// longer than a short lease lasts, and a new term shows that.
func (w *worker) examine() (busy, futile bool) {
	p := w.queue.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	if w.holder == nil {
		return false, false
	}
	sentIn := w.term
	w.term = p.up.Origin().Term
	return true, w.holder.ctx.Err() != nil || w.term != sentIn
}

// await returns the leases to renew next, or none if the stream is to be closed.
func (w *worker) await(ctx context.Context) []int64 {
	for {
		ids, idleLeft := w.next()
		if len(ids) > 0 || idleLeft <= 0 || !w.work.Wait(ctx, idleLeft) {
			return ids
		}
	}
}

// next returns the batch's leases or, if there is none, how much longer to wait for one.
func (w *worker) next() (ids []int64, idleLeft time.Duration) {
	q, p := w.queue, w.queue.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	w.term, w.sentAt, w.busy = p.up.Origin().Term, time.Now(), q.busy()
	for _, r := range w.batch {
		ids = append(ids, r.id)
	}
	idleFor := baseIdle
	if q.workers > q.limit {
		idleFor = 0
	} else if len(p.queues) > identityCrowd || len(p.queues) > crowd && q.who.User() == "" {
		idleFor = crowdedIdle
	}
	return ids, idleFor - time.Since(w.idleSince)
}

// carry returns once each of the batch's leases has had its reply.
func (w *worker) carry(stream pb.Lease_LeaseKeepAliveClient, ids []int64) error {
	for _, id := range ids {
		if stream.Send(&pb.LeaseKeepAliveRequest{ID: id}) != nil {
			break // Recv has the reason.
		}
	}
	for {
		resp, err := stream.Recv()
		if err != nil || w.reply(resp) {
			return err
		}
	}
}

// reply answers a renewal, and reports whether it was the batch's last. It goes by the lease's ID,
// since grpc-proxy may reply out of turn.
func (w *worker) reply(resp *pb.LeaseKeepAliveResponse) (last bool) {
	q := w.queue
	q.pool.mu.Lock()
	defer q.pool.mu.Unlock()
	i := slices.IndexFunc(w.batch, func(r renewal) bool { return r.id == resp.ID })
	if i < 0 {
		return false
	}
	answered := w.batch[i]
	w.batch = slices.Delete(w.batch, i, i+1)
	answered.finish(resp, nil)
	if resp.TTL > 0 && !w.sentAt.IsZero() {
		q.renewed(w.sentAt, w.busy)
	}
	w.sentAt = time.Time{}
	if len(w.batch) > 0 {
		return false
	}
	q.served++
	w.releaseLocked(nil)
	return true
}
