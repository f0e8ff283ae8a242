package lease

import (
	"container/list"
	"context"
	"sync"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// maxConfirming is how many strict renewals may be confirmed at once. Each needs a goroutine while
// it waits for a read, and a slow etcd makes all of them wait. This many keep up with 10,000
// renewals a second while a confirmation takes up to 1.6 s.
const maxConfirming = 16_384

// A confirmationQueue runs up to maxConfirming jobs at a time. The others wait in order, without
// a goroutine.
type confirmationQueue struct {
	mu      sync.Mutex
	running int
	// waiting holds waitingJobs.
	waiting list.List
}

type waitingJob struct {
	run func()
	// claim reports false if the job's context has ended, which runs the job out of turn.
	claim func() bool
}

// add does not block. A job must handle its own panic, and return at once when ctx has ended: it
// then leaves the queue, so that only open streams hold places in it.
func (q *confirmationQueue) add(ctx context.Context, job func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.running < maxConfirming {
		q.running++
		contain.Go(func() {
			for next := job; next != nil; next = q.next() {
				next()
			}
		})
		return
	}
	waiter := &waitingJob{run: job}
	place := q.waiting.PushBack(waiter)
	waiter.claim = contain.OnDone(ctx, func() {
		q.mu.Lock()
		q.waiting.Remove(place)
		q.mu.Unlock()
		job()
	})
}

// next returns nil if nothing waits, and then counts the caller's goroutine as ended.
func (q *confirmationQueue) next() func() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for q.waiting.Len() > 0 {
		if waiter := q.waiting.Remove(q.waiting.Front()).(*waitingJob); waiter.claim() {
			return waiter.run
		}
	}
	q.running--
	return nil
}
