package cluster

import (
	"context"
	"maps"
	"slices"
	"sync"
)

// Deletes knows which recent revisions were made by calls that say whether they deleted anything.
// A revoke or an unlock does not say. If it deletes nothing, its reply has the revision of the
// write before it, which may be a delete of the very keys that it was about. The zero value is ready.
type Deletes struct {
	mu sync.Mutex
	// underWay has a channel for each such call, which is closed at its end.
	underWay map[chan struct{}]struct{}
	made     [1024]int64
}

// Begin is for a call that is about to be sent. end takes its revision, or 0 if it deleted nothing,
// and may be called again.
func (d *Deletes) Begin() (end func(rev int64)) {
	done := make(chan struct{})
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.underWay == nil {
		d.underWay = map[chan struct{}]struct{}{}
	}
	d.underWay[done] = struct{}{}
	return func(rev int64) {
		d.mu.Lock()
		defer d.mu.Unlock()
		if rev > 0 {
			d.made[rev%int64(len(d.made))] = rev
		}
		if _, first := d.underWay[done]; first {
			delete(d.underWay, done)
			close(done)
		}
	}
}

// Made reports whether one of those calls has made a revision. It waits for those under way, or for ctx.
func (d *Deletes) Made(ctx context.Context, rev int64) bool {
	d.mu.Lock()
	awaited := slices.Collect(maps.Keys(d.underWay))
	d.mu.Unlock()
	for _, done := range awaited {
		select {
		case <-done:
		case <-ctx.Done():
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.made[rev%int64(len(d.made))] == rev
}
