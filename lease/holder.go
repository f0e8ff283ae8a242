package lease

import (
	"container/list"
	"context"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// batchSize is how many renewals a stream is sent ahead of their replies.
const batchSize = 16

// An answer is told once how a keep-alive ended. It must not block, or change the response.
type answer func(*pb.LeaseKeepAliveResponse, error)

// A renewal is one request to etcd, for all the keep-alives of a lease that came before it was sent.
type renewal struct {
	id      int64
	answers []answer
}

func (r renewal) finish(resp *pb.LeaseKeepAliveResponse, err error) {
	for _, answer := range r.answers {
		answer(resp, err)
	}
}

func fail(renewals []renewal, err error) {
	for _, r := range renewals {
		r.finish(nil, err)
	}
}

// A holder is one client's keep-alive stream, as the pool sees it.
type holder struct {
	// ctx is the stream's. Once that has ended, nothing is sent for it again.
	ctx context.Context
	who upstream.Credential

	// waiting is the renewals that no worker has yet, each for another lease.
	waiting []renewal
	// batches counts those that workers have.
	batches int
	// place is where it waits for a worker, and since when. It is nil while it does not.
	place *list.Element
	since time.Time
}

// add merges the keep-alives of one lease, since clientv3 repeats one twice a second while its
// reply is late.
func (h *holder) add(id int64, tell answer) {
	i := slices.IndexFunc(h.waiting, func(r renewal) bool { return r.id == id })
	if i < 0 {
		h.waiting = append(h.waiting, renewal{id, []answer{tell}})
		return
	}
	h.waiting[i].answers = append(h.waiting[i].answers, tell)
}

// hasBatch reports whether the holder should get a stream. It gets a second only for a full
// batch, so that a holder of few leases never takes more than the one that it would have opened.
func (h *holder) hasBatch() bool {
	return len(h.waiting) >= batchSize || len(h.waiting) > 0 && h.batches == 0
}

func (h *holder) takeBatch() []renewal {
	h.batches++
	batch := h.waiting
	if len(batch) <= batchSize {
		h.waiting = nil
		return batch
	}
	h.waiting = slices.Clone(batch[batchSize:])
	return batch[:batchSize]
}
