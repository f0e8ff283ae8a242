package lease

import (
	"container/list"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const (
	// baseStreams is how many streams a credential gets without any sign that it needs them.
	baseStreams = 16
	// targetWait is how long a holder may wait for a stream before there are more. etcd's shortest
	// lease leaves its client four times that.
	targetWait = 200 * time.Millisecond
	// reviewInterval is between looks at a queue that has holders waiting. One look at most
	// doubles its streams.
	reviewInterval = 50 * time.Millisecond
)

// A pool carries renewals over as few streams to etcd as keep up with them.
//
// etcd renews the leases of one stream in turn, as that stream's user. A follower asks the leader
// for each, and one that has run out is answered only once it is revoked. So a fixed number of
// streams can be too few, and whoever shares a stream can be held up by another's lease.
//
// A stream is therefore lent to one holder at a time, for one batch of its renewals. A holder then
// waits for nobody's lease but its own, and meets nobody's refusal but its own, as on etcd. What
// is left is the wait for a stream, which review keeps short.
type pool struct {
	up *upstream.Upstream
	// streams counts those that are open.
	streams atomic.Int64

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
	workers int
	// idle has each *worker without a batch, the longest idle first. It is empty unless holders is.
	idle list.List

	// reviewing is whether a review is due, and served counts the batches answered since the last.
	reviewing bool
	served    int
	// wasShort is whether the last review found too few workers.
	wasShort  bool
	repliedAt time.Time
}

func newPool(up *upstream.Upstream) *pool {
	p := &pool{up: up, queues: map[upstream.Credential]*queue{}}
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
		q = &queue{pool: p, who: h.who}
		p.queues[h.who] = q
	}
	h.add(id, answer)
	q.enter(h)
	q.dispatch(baseStreams)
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

// dispatch gives the waiting holders to idle workers, and starts workers until there are most.
// It takes the worker that was busy last, so that the unneeded ones stay idle and end.
func (q *queue) dispatch(most int) {
	for q.holders.Len() > 0 {
		var w *worker
		switch {
		case q.idle.Len() > 0:
			w = q.idle.Remove(q.idle.Back()).(*worker)
		case q.workers < most:
			w = q.startWorker()
		default:
			q.scheduleReview()
			return
		}
		h := q.holders.Remove(q.holders.Front()).(*holder)
		h.place = nil
		w.assign(h)
		q.enter(h)
	}
}

func (q *queue) scheduleReview() {
	if !q.reviewing {
		q.reviewing, q.served = true, 0
		contain.After(reviewInterval, q.review)
	}
}

// review adds workers if the holders that wait would not be served within targetWait. It must find
// that twice running, since the moment after a pause of etcd's looks the same.
func (q *queue) review() {
	q.pool.mu.Lock()
	defer q.pool.mu.Unlock()
	q.reviewing = false
	if q.holders.Len() == 0 || q.pool.ctx.Err() != nil {
		q.wasShort = false
		return
	}
	most := q.workers
	servedInTime := q.served * int(targetWait/reviewInterval)
	short := q.holders.Len() > servedInTime && q.etcdServes()
	if short && q.wasShort {
		most = 2 * q.workers
		if servedInTime > 0 {
			most = min(most, 1+q.workers*q.holders.Len()/servedInTime)
		}
	}
	q.wasShort = short
	q.dispatch(most)
}

// etcdServes reports whether etcd has answered since the first holder began to wait, and otherwise
// has that found out. Without a leader, more streams would only wait too.
func (q *queue) etcdServes() bool {
	since := q.holders.Front().Value.(*holder).since
	if q.repliedAt.After(since) || q.pool.up.ServedSince(since) {
		return true
	}
	q.pool.up.Recheck()
	return false
}
