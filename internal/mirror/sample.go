package mirror

import (
	"context"
	"hash/maphash"
	"math"
	"math/rand/v2"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/backend"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// A question is what a sample asks about the keys at a revision.
type question struct {
	rev    int64
	prefix string
	// keys are to be read. Empty ones are left out.
	keys [][]byte
	// Unless that is no revision, it asks for the first key that was last put from quietFrom to quietTo,
	// in which the store has no change. For that etcd goes through all keys of the prefix.
	quietFrom, quietTo int64
}

// A sample is how many keys there were at a revision, and the state of some of
// them. It tells two histories apart where no events are to be compared.
type sample struct {
	question
	count int64
	kvs   []*mvccpb.KeyValue
}

type rangeFunc func(context.Context, *pb.RangeRequest) (*pb.RangeResponse, error)

func takeSample(ctx context.Context, read rangeFunc, q question) (*sample, error) {
	first, end := keyspace.Prefix(q.prefix)
	requests := []*pb.RangeRequest{{Key: first, RangeEnd: end, CountOnly: true}}
	if 0 < q.quietFrom && q.quietFrom <= q.quietTo {
		requests = append(requests, &pb.RangeRequest{Key: first, RangeEnd: end, MinModRevision: q.quietFrom, MaxModRevision: q.quietTo, Limit: 1, KeysOnly: true})
	}
	for _, key := range q.keys {
		if len(key) > 0 {
			requests = append(requests, &pb.RangeRequest{Key: key})
		}
	}
	s := &sample{question: q}
	for _, req := range requests {
		req.Revision = q.rev
		resp, err := read(ctx, req)
		if err != nil {
			return nil, err
		}
		if req.CountOnly {
			s.count = resp.Count
		}
		for _, kv := range resp.Kvs {
			if s.kvs = append(s.kvs, kv); req.KeysOnly {
				kv.Lease = 0 // Releases differ in whether they give it.
			}
		}
	}
	return s, nil
}

func sampleEtcd(ctx context.Context, link *upstream.Link, q question) (*sample, error) {
	return takeSample(ctx, func(ctx context.Context, req *pb.RangeRequest) (*pb.RangeResponse, error) {
		resp, err := pb.NewKVClient(link.Own()).Range(ctx, req)
		return resp, link.Explain(err)
	}, q)
}

func sameKV(a, b *mvccpb.KeyValue) bool { return proto.Equal(a, b) }

// Large keys are left out of those picked at random, so that a sample stays cheap.
const (
	sampledKeys    = 16
	maxSampledSize = 2 << 10
)

// someKeys returns a key, and those of the rows that follow some revisions picked at random.
func (s *Store) someKeys(first []byte) ([][]byte, error) {
	return guarded(s, func() ([][]byte, error) {
		keys := [][]byte{first}
		// A read with a limit would prefer the rows that are not committed.
		s.backend.ForceCommit()
		tx := s.backend.ReadTx()
		tx.RLock()
		defer tx.RUnlock()
		for range sampledKeys {
			if row := rowFrom(tx, 1+rand.N(s.Rev())); len(row) <= maxSampledSize {
				key, _ := SplitRow(row)
				keys = append(keys, slices.Clone(key))
			}
		}
		return keys, nil
	})
}

// rowFrom returns the first row at or after a revision, or nil.
func rowFrom(tx backend.ReadTx, rev int64) []byte {
	if _, rows := tx.UnsafeRange(schema.Key, revKey(rev, 0), revKey(math.MaxInt64, 0), 1); len(rows) > 0 {
		return rows[0]
	}
	return nil
}

// A fingerprint is a hash of each key's state at one revision, kept when a store is given
// up for being behind.
//
// If etcd then compacts past that revision, the next store has no event to show that it
// is the same history, and a restored cluster looks just like that. But each of its keys
// that claims to be unchanged since the revision can be looked for here. If all are found,
// a watch of such a key has missed nothing.
type fingerprint struct {
	rev int64
	// keys is sorted.
	keys []uint64
}

func fingerprintOf(store *Store) (*fingerprint, error) {
	f := &fingerprint{rev: store.Rev()}
	err := store.eachKey("", f.rev, func(kv *mvccpb.KeyValue) { f.keys = append(f.keys, hashState(kv)) })
	if err != nil {
		return nil, err
	}
	slices.Sort(f.keys)
	return f, nil
}

// agrees reports whether the store's oldest keys are as the fingerprint has them.
func (f *fingerprint) agrees(store *Store) (bool, error) {
	agrees := true
	err := store.eachKey("", max(f.rev, store.Compacted()), func(kv *mvccpb.KeyValue) {
		if agrees && kv.ModRevision <= f.rev {
			_, agrees = slices.BinarySearch(f.keys, hashState(kv))
		}
	})
	return agrees, err
}

func hashState(kv *mvccpb.KeyValue) uint64 {
	type state struct {
		key, value                        uint64
		created, modified, version, lease int64
	}
	return maphash.Comparable(digestSeed, state{
		maphash.Bytes(digestSeed, kv.Key), maphash.Bytes(digestSeed, kv.Value),
		kv.CreateRevision, kv.ModRevision, kv.Version, kv.Lease,
	})
}
