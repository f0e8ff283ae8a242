package mirror

import (
	"context"
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// A sample is how many keys there were at a revision, and the state of one of
// them. It tells two histories apart where compaction has left no events to compare.
type sample struct {
	rev   int64
	key   []byte
	count int64
	kv    *mvccpb.KeyValue
}

type rangeFunc func(context.Context, *pb.RangeRequest) (*pb.RangeResponse, error)

func takeSample(ctx context.Context, read rangeFunc, rev int64, key []byte) (*sample, error) {
	first, end := keyspace.Prefix("")
	all, err := read(ctx, &pb.RangeRequest{Key: first, RangeEnd: end, Revision: rev, CountOnly: true})
	if err != nil {
		return nil, err
	}
	s := &sample{rev: rev, key: key, count: all.Count}
	if len(key) == 0 {
		return s, nil
	}
	one, err := read(ctx, &pb.RangeRequest{Key: key, Revision: rev})
	if len(one.GetKvs()) > 0 {
		s.kv = one.Kvs[0]
	}
	return s, err
}

func sampleEtcd(ctx context.Context, link *upstream.Link, rev int64, key []byte) (*sample, error) {
	return takeSample(ctx, func(ctx context.Context, req *pb.RangeRequest) (*pb.RangeResponse, error) {
		resp, err := pb.NewKVClient(link.Own()).Range(ctx, req)
		return resp, link.Explain(err)
	}, rev, key)
}

// compare returns errDiverged unless the store agrees with the sample.
func (s *sample) compare(store *Store) error {
	// It must not be cut short, or the store would go on unchecked.
	own, err := takeSample(context.Background(), store.Range, s.rev, s.key)
	if err != nil {
		return store.poison(err)
	}
	if own.count != s.count || !proto.Equal(own.kv, s.kv) {
		return fmt.Errorf("%w: the keys at revision %d have changed", errDiverged, s.rev)
	}
	return nil
}
