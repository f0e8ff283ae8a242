package watch_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// keys is sorted, and has both ends of the keyspace and keys that prefix others.
var keys = []string{"\x00", "a", "a\x00", "a/1", "a/2", "a/3", "a0", "b", "b/1", "b/2", "c", "\xff", "\xff\xff"}

// A workload makes random writes. A seed gives the same ones on every run.
type workload struct {
	*rand.Rand
	// prefix, unless empty, is that of the only keys that are watched. Most writes are then outside it.
	prefix string
	leases []int64
	// rev and compacted are the cluster's.
	rev, compacted int64
}

func (l *workload) key() string { return keys[l.IntN(len(keys))] }

// span returns a key, a range, or everything from a key.
func (l *workload) span() (key, end string) {
	i := l.IntN(len(keys))
	switch kind := l.IntN(4); {
	case kind == 0:
		return keys[i], "\x00"
	case kind == 1 || i == len(keys)-1:
		return keys[i], ""
	}
	return keys[i], keys[i+1+l.IntN(len(keys)-i-1)]
}

func (l *workload) putOp(key string) *pb.RequestOp {
	var lease int64
	if len(l.leases) > 0 && l.IntN(2) == 0 {
		lease = l.leases[l.IntN(len(l.leases))]
	}
	return putOp(key, fmt.Sprint(l.Uint64())[:l.IntN(4)], lease)
}

// ops touches distinct keys, in no order.
func (l *workload) ops() []*pb.RequestOp {
	var ops []*pb.RequestOp
	for _, i := range l.Perm(len(keys))[:1+l.IntN(6)] {
		if l.IntN(3) == 0 {
			ops = append(ops, deleteOp(keys[i], ""))
		} else {
			ops = append(ops, l.putOp(keys[i]))
		}
	}
	return ops
}

func (l *workload) write(s *server) {
	for l.prefix != "" && l.IntN(3) > 0 {
		l.rev = s.txn(l.putOp("outside"))
	}
	switch n := l.IntN(20); {
	case n < 2:
		lease, err := s.LeaseGrant(s.ctx, &pb.LeaseGrantRequest{ID: 1 + l.Int64N(1<<62), TTL: 3600})
		require.NoError(s.t, err)
		l.leases = append(l.leases, lease.ID)
	case n < 4 && len(l.leases) > 0:
		resp, err := s.LeaseRevoke(s.ctx, &pb.LeaseRevokeRequest{ID: l.leases[0]})
		require.NoError(s.t, err)
		l.leases, l.rev = slices.Delete(l.leases, 0, 1), resp.Header.Revision
	case n < 6:
		l.rev = s.txn(deleteOp(l.span()))
	case n < 12:
		l.rev = s.txn(l.putOp(l.key()))
	default:
		exists := &pb.Compare{
			Key: []byte(l.key()), Target: pb.Compare_VERSION, Result: pb.Compare_GREATER,
			TargetUnion: &pb.Compare_Version{},
		}
		resp, err := s.Txn(s.ctx, &pb.TxnRequest{Compare: []*pb.Compare{exists}, Success: l.ops(), Failure: l.ops()})
		require.NoError(s.t, err)
		l.rev = resp.Header.Revision
	}
}

// writeDeletes makes a revision whose deletes and their order no Range shows.
func (l *workload) writeDeletes(s *server, withPut bool) int64 {
	s.txn(l.putOp("a"), l.putOp("c"))
	ops := []*pb.RequestOp{deleteOp("c", ""), deleteOp("a", "")}
	if withPut {
		ops = slices.Insert(ops, 1, l.putOp("b"))
	}
	l.rev = s.txn(ops...)
	return l.rev
}

func (l *workload) compact(s *server, rev int64) {
	s.compact(rev)
	l.compacted = rev
}

// everything is the range of all keys that are watched.
func (l *workload) everything() (key, end string) {
	return cmp.Or(l.prefix, "\x00"), clientv3.GetPrefixRangeEnd(l.prefix)
}

func (l *workload) watch() *create {
	key, end := l.span()
	for l.prefix != "" && (!strings.HasPrefix(key, l.prefix) || end == "\x00" || end > clientv3.GetPrefixRangeEnd(l.prefix)) {
		key, end = l.span()
	}
	c := &create{Key: []byte(key), RangeEnd: []byte(end), PrevKv: l.IntN(2) == 0, Fragment: l.IntN(2) == 0}
	for _, filter := range []pb.WatchCreateRequest_FilterType{pb.WatchCreateRequest_NOPUT, pb.WatchCreateRequest_NODELETE} {
		if l.IntN(5) == 0 {
			c.Filters = append(c.Filters, filter)
		}
	}
	switch l.IntN(6) {
	case 0:
		c.StartRevision = l.rev + 1 + l.Int64N(3)
	case 1:
		c.StartRevision = max(1, l.compacted-l.Int64N(2))
	case 2, 3:
		c.StartRevision = max(1, l.compacted) + l.Int64N(l.rev-max(1, l.compacted)+1)
	}
	return c
}
