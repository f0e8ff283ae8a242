package mirror

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/auth"
	"go.etcd.io/etcd/server/v3/storage/backend"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const (
	// firstWrite is the revision of a cluster's first write. A compaction before that takes nothing.
	firstWrite = 2

	progressInterval = 2 * time.Second
	// Pages of a Range grow from firstPage keys towards rangeBytes, as etcd
	// counts all remaining keys for each page.
	firstPage  = 16
	maxPage    = 100_000
	rangeBytes = 16 << 20
)

var (
	// ErrNamespaced is how a proxy with a namespace refuses a snapshot, and so
	// how the proxy behind it learns what it is.
	ErrNamespaced = status.Error(codes.PermissionDenied, "etcd_proxy: a snapshot cannot be confined to a namespace")

	errUnsuitable = errors.New("the upstream is of no use to this mirror")
	errNoSnapshot = errors.New("etcd refused a snapshot")
	// rawDenials are how etcd 3.4 refuses a snapshot.
	rawDenials = []error{auth.ErrPermissionDenied, auth.ErrUserEmpty, auth.ErrInvalidAuthToken, auth.ErrAuthOldRevision}
)

// A seeder fills a new store with all the history that etcd still has.
type seeder struct {
	link     *upstream.Link
	store    *Store
	fragment bool
	// oneWatch is whether the upstream can be trusted with only one at a time.
	oneWatch bool
	log      *zap.Logger
	reported time.Time
}

// seed is the fill of buildStore.
func (s *session) seed(store *Store) (err error) {
	fill := seeder{link: s.link, store: store, fragment: s.pacing.fragment, log: s.log, reported: time.Now()}
	s.log.Info("seeding the mirror", zap.Int64("revision", s.start.rev), zap.String("dir", store.scratch.dir))
	// The feed is opened during the download. Afterwards it would start far behind, and a
	// cluster that compacts often might never let it catch up.
	openFeed := func() error { return s.openFeed(s.firstFed(s.start.rev, s.start.compacted)) }
	if s.prefix == "" {
		if err = fill.fromSnapshot(s.ctx, openFeed); !errors.Is(err, errNoSnapshot) {
			return err
		}
		s.log.Info("seeding from a range and a replay", zap.NamedError("reason", err))
	}
	fill.oneWatch, err = mergesWatches(s.ctx, s.link, s.prefix)
	if err == nil && !fill.oneWatch {
		err = openFeed()
	}
	if err != nil {
		return err
	}
	return fill.fromRange(s.ctx, s.start)
}

func (s *seeder) report(fields ...zap.Field) {
	if time.Since(s.reported) >= progressInterval {
		s.reported = time.Now()
		s.log.Info("seeding", fields...)
	}
}

// fromSnapshot takes a member's own mvcc file. It calls granted once that is on its way.
func (s *seeder) fromSnapshot(ctx context.Context, granted func() error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := pb.NewMaintenanceClient(s.link.Own()).Snapshot(ctx, &pb.SnapshotRequest{})
	if err != nil {
		return err
	}
	first, err := stream.Recv()
	switch code := status.Code(err); {
	case upstream.Is(err, ErrNamespaced):
		return fmt.Errorf("%w: it is a proxy with a namespace, whose revisions have gaps; set mirror_prefix, or use the cluster", errUnsuitable)
	case upstream.Denied(err), upstream.Is(err, rawDenials...), code == codes.PermissionDenied, code == codes.Unimplemented:
		return fmt.Errorf("%w: %s", errNoSnapshot, status.Convert(err).Message())
	case err != nil:
		return err
	}
	if err := granted(); err != nil {
		return err
	}
	raw, err := s.store.scratch.openRaw()
	if err != nil {
		return s.store.poison(err)
	}
	defer raw.discard()
	if err := s.download(raw, stream, first.Blob); err != nil {
		return err
	}
	if err := s.store.fillFrom(raw); err != nil {
		return err
	}
	return s.store.openBackend()
}

// download writes every blob but the last, which is the others' checksum.
func (s *seeder) download(file io.Writer, stream pb.Maintenance_SnapshotClient, blob []byte) error {
	sum := sha256.New()
	out := io.MultiWriter(file, sum)
	for written := int64(0); ; {
		resp, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return err
		}
		if _, err := out.Write(blob); err != nil {
			return s.store.poison(err)
		}
		written += int64(len(blob))
		blob = resp.Blob
		s.report(zap.Int64("bytes", written), zap.Uint64("bytes_left", resp.RemainingBytes))
	}
	if !bytes.Equal(sum.Sum(nil), blob) {
		return errors.New("the snapshot does not match its checksum")
	}
	return nil
}

// fromRange reads the keys as they were at etcd's last compaction, and then the history since.
func (s *seeder) fromRange(ctx context.Context, at head) error {
	if err := s.store.openBackend(); err != nil {
		return err
	}
	if at.compacted < firstWrite {
		if err := s.store.createBuckets(0, 0); err != nil {
			return err
		}
		return s.copyHistory(ctx, at, true)
	}
	if err := s.store.createBuckets(at.compacted, at.compacted); err != nil {
		return err
	}
	hasPuts, err := s.copyOlderRows(ctx, at.compacted)
	if err != nil {
		return err
	}
	// A Range has neither the deletes of that revision itself, nor their order.
	return s.copyHistory(ctx, at, hasPuts || at.rev > at.compacted)
}

// copyOlderRows writes the keys that are alive at rev and were put before it.
// It reports whether any was put at rev itself.
func (s *seeder) copyOlderRows(ctx context.Context, rev int64) (hasPuts bool, err error) {
	key, end := keyspace.Prefix(s.store.prefix)
	// No watch can start before rev, so these rows' order does not matter.
	var copied int64
	for limit := int64(firstPage); ; {
		page, err := pb.NewKVClient(s.link.Own()).Range(ctx, &pb.RangeRequest{Key: key, RangeEnd: end, Revision: rev, Limit: limit})
		if err != nil {
			return false, s.link.Explain(err)
		}
		// bbolt splits a node only on commit, so inserts out of order are quadratic.
		byRev := slices.SortedStableFunc(slices.Values(page.Kvs), func(a, b *mvccpb.KeyValue) int {
			return cmp.Compare(a.ModRevision, b.ModRevision)
		})
		first := copied
		err = s.store.write(func(tx backend.BatchTx) error {
			for i, kv := range byRev {
				if kv.ModRevision == rev {
					break
				}
				if err := putRow(tx, revKey(kv.ModRevision, first+int64(i)), kv); err != nil {
					return err
				}
			}
			return nil
		})
		copied += int64(len(byRev))
		hasPuts = hasPuts || len(byRev) > 0 && byRev[len(byRev)-1].ModRevision == rev
		if err != nil || !page.More || len(page.Kvs) == 0 {
			return hasPuts, err
		}
		key = append(slices.Clip(page.Kvs[len(page.Kvs)-1].Key), 0)
		limit = max(1, min(4*limit, maxPage, limit*rangeBytes/int64(proto.Size(page))))
		s.report(zap.Int64("keys", copied), zap.Int64("keys_left", page.Count-int64(len(page.Kvs))))
	}
}

func putRow(tx backend.BatchTx, at []byte, kv *mvccpb.KeyValue) error {
	row, err := proto.Marshal(kv)
	if err == nil {
		tx.UnsafePut(schema.Key, at, row)
	}
	return err
}
