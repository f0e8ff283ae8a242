package api

import (
	"iter"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/protobuf/proto"
)

// An action is what a request does to a key.
type action uint8

const (
	getsKey action = iota
	putsKey
	deletesKey
)

// A touch is a key or a range that a request names.
type touch struct {
	action   action
	key, end []byte
	// size is that of the key and value that a put stores, or 0 if it keeps the value.
	size int64
}

// lockSuffix is the most that etcd adds to a lock's name to make its key: a slash and a lease.
const lockSuffix = 1 + 16

// touchOf returns what a request other than a transaction names, if anything.
func touchOf(req proto.Message) (_ touch, ok bool) {
	put := func(key []byte, more int) (touch, bool) {
		return touch{action: putsKey, key: key, size: int64(len(key) + more)}, true
	}
	switch r := req.(type) {
	case *pb.RangeRequest:
		return touch{action: getsKey, key: r.Key, end: r.RangeEnd}, true
	case *pb.DeleteRangeRequest:
		return touch{action: deletesKey, key: r.Key, end: r.RangeEnd}, true
	case *pb.PutRequest:
		if r.IgnoreValue {
			return touch{action: putsKey, key: r.Key}, true
		}
		return put(r.Key, len(r.Value))
	case *v3lockpb.LockRequest:
		return put(r.Name, lockSuffix)
	case *v3lockpb.UnlockRequest:
		return touch{action: deletesKey, key: r.Key}, true
	case *v3electionpb.CampaignRequest:
		return put(r.Name, lockSuffix+len(r.Value))
	case *v3electionpb.ProclaimRequest:
		return put(r.Leader.GetKey(), len(r.Value))
	case *v3electionpb.ResignRequest:
		return touch{action: deletesKey, key: r.Leader.GetKey()}, true
	case *v3electionpb.LeaderRequest:
		return touch{action: getsKey, key: r.Name}, true
	}
	return touch{}, false
}

// steps yields a request, or those in both branches of a transaction.
func steps(req proto.Message) iter.Seq[proto.Message] {
	return func(yield func(proto.Message) bool) { eachStep(req, yield) }
}

func eachStep(req proto.Message, yield func(proto.Message) bool) bool {
	txn, ok := req.(*pb.TxnRequest)
	if !ok {
		return yield(req)
	}
	for _, op := range slices.Concat(txn.Success, txn.Failure) {
		if !eachStep(chosen(op), yield) {
			return false
		}
	}
	return true
}

// touches yields all that a request names, but for a transaction's comparisons.
func touches(req proto.Message) iter.Seq[touch] {
	return func(yield func(touch) bool) {
		for step := range steps(req) {
			if t, ok := touchOf(step); ok && !yield(t) {
				return
			}
		}
	}
}

// writes reports whether either branch could write.
func writes(txn *pb.TxnRequest) bool {
	for t := range touches(txn) {
		if t.action != getsKey {
			return true
		}
	}
	return false
}

// dropValues lets go of the second copy that decoding has made of each value.
func dropValues(req proto.Message) {
	for step := range steps(req) {
		if put, ok := step.(*pb.PutRequest); ok {
			put.Value = nil
		}
	}
}

// takesLock reports whether a request names a lock or an election, and makes a key of its own under that.
func takesLock(req proto.Message) bool {
	switch req.(type) {
	case *v3lockpb.LockRequest, *v3electionpb.CampaignRequest:
		return true
	}
	return false
}
