package contain

import (
	"sync"
	"time"
)

const (
	// maxSpares is how many goroutines may wait for more work, and spareTime for how long at most.
	maxSpares = 128
	spareTime = time.Second
)

// spares are goroutines that have finished their work. The last to do so is used first.
var spares struct {
	sync.Mutex
	waiting []chan func()
	// dismissing is whether a timer will end them.
	dismissing bool
}

// Warm is Go, on a goroutine that has just done other work if there is one. Its stack has
// grown already, and growing one costs as much as a small request.
func Warm(f func()) {
	if spare := takeSpare(); spare != nil {
		spare <- f
		return
	}
	go work(f)
}

// Spare is the function in which a goroutine of Warm's waits for more work. It is no leak.
const Spare = "github.com/caddyetcd/caddy-etcd/internal/contain.work"

func work(f func()) {
	run(f)
	for next := make(chan func(), 1); addSpare(next); {
		f := <-next
		if f == nil {
			return
		}
		run(f)
	}
}

func takeSpare() (spare chan func()) {
	spares.Lock()
	defer spares.Unlock()
	if last := len(spares.waiting) - 1; last >= 0 {
		spare, spares.waiting = spares.waiting[last], spares.waiting[:last]
	}
	return spare
}

func addSpare(next chan func()) bool {
	spares.Lock()
	defer spares.Unlock()
	if len(spares.waiting) == maxSpares {
		return false
	}
	spares.waiting = append(spares.waiting, next)
	if !spares.dismissing {
		spares.dismissing = true
		time.AfterFunc(spareTime, dismissSpares)
	}
	return true
}

func dismissSpares() {
	spares.Lock()
	defer spares.Unlock()
	for _, spare := range spares.waiting {
		close(spare)
	}
	spares.waiting, spares.dismissing = nil, false
}
