package lease

import (
	"container/list"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// A pool carries renewals over as few streams to etcd as keep up with them.
//
// etcd renews the leases of one stream in turn, as that stream's user. A follower asks the leader
// for each, and one that has run out is answered only once it is revoked. So a fixed number of
// streams can be too few, and whoever shares a stream can be held up by another's lease.
//
// A stream is therefore lent to one holder at a time, for one batch of its renewals. A holder then
// waits for nobody's lease but its own, and meets nobody's refusal but its own, as on etcd. What
// is left is the wait for a stream, which a sizer keeps short.
type pool struct {
	up *upstream.Upstream
	// streams counts those that are open.
	streams atomic.Int64
	// shortcut is nil unless one is open.
	shortcut       atomic.Pointer[shortcut]
	shortcutWanted wake.Bell

	ctx     context.Context
	stop    context.CancelFunc
	running contain.Group

	// mu guards queues, and all that they lead to: each queue, its workers and its holders.
	mu     sync.Mutex
	queues map[upstream.Credential]*queue
}

// A queue is the holders of one credential that wait for a stream, and the workers that serve
// them. It is in its pool for as long as it has a worker.
type queue struct {
	pool *pool
	who  upstream.Credential
	// holders has each *holder with a batch to send, the longest waiting first.
	holders list.List
	// workers beyond the sizer's limit end when they are idle.
	workers int
	sizer
	// idle has each *worker without a batch, the longest idle first.
	idle list.List

	// reviewing is whether a review is due.
	reviewing bool
}

func newPool(up *upstream.Upstream) *pool {
	p := &pool{up: up, shortcutWanted: wake.NewBell(), queues: map[upstream.Credential]*queue{}}
	p.ctx, p.stop = context.WithCancel(context.Background())
	return p
}

func (p *pool) close() {
	p.mu.Lock()
	p.stop()
	p.mu.Unlock()
	p.running.Wait()
}

// renew tries until etcd answers, etcd refuses the holder, or the holder leaves.
func (p *pool) renew(h *holder, id int64, answer answer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil || h.ctx.Err() != nil {
		answer(nil, upstream.ErrUnreachable)
		return
	}
	q := p.queues[h.who]
	if q == nil {
		q = &queue{pool: p, who: h.who, sizer: sizer{limit: baseStreams}}
		p.queues[h.who] = q
	}
	h.add(id, answer)
	q.enter(h)
	q.dispatch()
}

// leave fails the renewals that have not been sent for a holder whose context has ended.
func (p *pool) leave(h *holder) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if h.place != nil {
		p.queues[h.who].holders.Remove(h.place)
		h.place = nil
	}
	fail(h.waiting, upstream.ErrUnreachable)
	h.waiting = nil
}

// enter puts a holder at the back, if it has a batch to send and is not waiting already.
func (q *queue) enter(h *holder) {
	if h.place == nil && h.hasBatch() {
		h.place, h.since = q.holders.PushBack(h), time.Now()
	}
}

func (q *queue) busy() int { return q.workers - q.idle.Len() }

// dispatch gives the waiting holders to workers, up to the limit. It takes the worker that was busy
// last, so that the unneeded ones stay idle and end.
func (q *queue) dispatch() {
	for q.holders.Len() > 0 && q.busy() < q.limit {
		var w *worker
		if q.idle.Len() > 0 {
			w = q.idle.Remove(q.idle.Back()).(*worker)
		} else {
			w = q.startWorker()
		}
		h := q.holders.Remove(q.holders.Front()).(*holder)
		h.place = nil
		w.assign(h)
		q.enter(h)
	}
	if !q.reviewing && (q.holders.Len() > 0 || q.limit > baseStreams) {
		q.reviewing, q.tally = true, tally{}
		contain.After(reviewInterval, q.resize)
	}
}

// resize has the limit reviewed, and acts on it.
func (q *queue) resize() {
	p := q.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	q.reviewing = false
	if p.ctx.Err() != nil {
		return
	}
	b := backlog{busy: q.busy(), waiting: q.holders.Len()}
	if b.waiting > 0 {
		b.since = q.holders.Front().Value.(*holder).since
	}
	overdue := q.review(b, p.servedSince)
	if overdue && q.who.MayVisit() {
		p.shortcutWanted.Ring()
	}
	q.wakeExtras()
	q.dispatch()
}

// wakeExtras lets the idle workers beyond the limit see that they are.
func (q *queue) wakeExtras() {
	extras := q.workers - q.limit
	for place := q.idle.Front(); place != nil && extras > 0; place = place.Next() {
		place.Value.(*worker).work.Ring()
		extras--
	}
}

// servedSince reports whether etcd has answered a probe since t, and otherwise has one sent.
func (p *pool) servedSince(t time.Time) bool {
	served := p.up.ServedSince(t)
	if !served {
		p.up.Recheck()
	}
	return served
}
