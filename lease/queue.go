package lease

import (
	"sync"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// maxConfirming is how many strict renewals may be confirmed at once. Each needs a goroutine while
// it waits for a read, and a slow etcd makes all of them wait. This many keep up with 10,000
// renewals a second until a read takes longer than a second.
const maxConfirming = 16_384

// A confirmationQueue runs up to maxConfirming jobs at a time. The others wait in order, without
// a goroutine.
type confirmationQueue struct {
	mu      sync.Mutex
	running int
	waiting []func()
}

// add does not block. The job must handle its own panic.
func (q *confirmationQueue) add(job func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.running == maxConfirming {
		q.waiting = append(q.waiting, job)
		return
	}
	q.running++
	contain.Go(func() {
		for ; job != nil; job = q.next() {
			job()
		}
	})
}

// next returns nil if nothing waits, and then counts the caller's goroutine as ended.
func (q *confirmationQueue) next() func() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.waiting) == 0 {
		q.running--
		q.waiting = nil
		return nil
	}
	job := q.waiting[0]
	q.waiting[0], q.waiting = nil, q.waiting[1:]
	return job
}
