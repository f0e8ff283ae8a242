package quota

import (
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
)

// A write is what one request may store.
type write struct {
	// puts has those of both branches of a transaction, and size is their sum.
	puts     []put
	size     int64
	contends bool
	// growth is the most that the request adds, given the size of each key. What it deletes or shrinks
	// is not set against that, as that may not happen.
	growth func(sizes map[string]int64) int64

	// The ledger's lock guards the rest. Neither is set while the write is under way. revision is
	// that of etcd's reply, and doubtedAt when the call ended without a clear one.
	revision  int64
	doubtedAt time.Time
}

// A put's size is that of its key and value.
type put struct {
	key  string
	size int64
}

func writeOf(req proto.Message) *write {
	w := new(write)
	w.growth = w.add(req)
	return w
}

// add takes a request or a step of one, and returns its growth.
func (w *write) add(req proto.Message) func(map[string]int64) int64 {
	if txn, ok := req.(*pb.TxnRequest); ok {
		success, failure := w.addBranch(txn.Success), w.addBranch(txn.Failure)
		return func(sizes map[string]int64) int64 { return max(success(sizes), failure(sizes)) }
	}
	var p put
	for t := range call.Touches(req) {
		if value, stores := t.Value(); stores {
			key := storedKey(t)
			w.contends = t.Action == call.Contends
			p = put{key, int64(len(key) + len(value))}
			w.puts, w.size = append(w.puts, p), w.size+p.size
		}
	}
	return func(sizes map[string]int64) int64 { return max(0, p.size-sizes[p.key]) }
}

func (w *write) addBranch(ops []*pb.RequestOp) func(map[string]int64) int64 {
	var steps []func(map[string]int64) int64
	for _, op := range ops {
		steps = append(steps, w.add(call.Step(op)))
	}
	return func(sizes map[string]int64) (sum int64) {
		for _, growth := range steps {
			sum += growth(sizes)
		}
		return sum
	}
}

// storedKey knows that etcd names a contender's key after its lease.
func storedKey(t call.Touch) string {
	if t.Action == call.Contends {
		return fmt.Sprintf("%s/%x", t.Key(), *t.Lease)
	}
	return string(t.Key())
}
