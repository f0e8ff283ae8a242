package wake

import (
	"iter"
	"runtime"
	"sync"
)

// walkStep is how many entries Walk reads in one hold of the lock.
const walkStep = 256

// Walk goes through a map that mu guards in short steps, so that a large one keeps nobody waiting.
// It calls read with mu held, and yields what that accepts without. As with any range over a map,
// entries that are added meanwhile may be left out.
func Walk[K comparable, V, T any](mu *sync.Mutex, m *map[K]V, read func(K, V) (_ T, accept bool)) iter.Seq[T] {
	return func(yield func(T) bool) {
		var step []T
		// pause lets go of mu while it yields the step.
		pause := func() bool {
			mu.Unlock()
			defer mu.Lock()
			for _, item := range step {
				if !yield(item) {
					return false
				}
			}
			step = step[:0]
			runtime.Gosched() // Go's mutex would let this goroutine straight back in.
			return true
		}
		mu.Lock()
		defer mu.Unlock()
		walked := 0
		for key, value := range *m {
			if item, accept := read(key, value); accept {
				step = append(step, item)
			}
			if walked++; walked%walkStep == 0 && !pause() {
				return
			}
		}
		pause()
	}
}
