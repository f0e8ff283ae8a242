package mirror

import (
	"context"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/pkg/v3/traceutil"
	"go.etcd.io/etcd/server/v3/storage/mvcc"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

// mvcc limits a read by keys, and a value's size shows only once it is in memory. So a pager
// starts with a few keys, and takes more at a time while its pages stay under pagerBytes.
const (
	firstPagerKeys = 4
	mostPagerKeys  = 256
	pagerBytes     = 64 << 10
)

// A pager reads the keys of a range in order. Writes wait for one page, and nothing is held
// between pages.
type pager struct {
	store *Store
	// from and end are what is left of the range, as mvcc takes it.
	from, end []byte
	// opts are those of the next read, and the caller may change them.
	opts mvcc.RangeOptions
	// more is false once a page has reached the end of the range.
	more bool
}

// pager takes a range as on the wire. If rev is 0, each page is of the store's revision at that time.
func (s *Store) pager(key, end []byte, rev int64) *pager {
	if len(end) == 0 {
		end = nil
	} else if string(end) == keyspace.Lowest {
		end = []byte{}
	}
	return &pager{store: s, from: key, end: end, opts: mvcc.RangeOptions{Rev: rev, Limit: firstPagerKeys}, more: true}
}

// next returns a page, which may be empty and is the caller's own.
func (p *pager) next(ctx context.Context) (*mvcc.RangeResult, error) {
	from, end, opts := p.from, p.end, p.opts
	page, err := guarded(p.store, func() (*mvcc.RangeResult, error) {
		tx := p.store.kv.Read(mvcc.SharedBufReadTxMode, traceutil.TODO())
		defer tx.End()
		return tx.Range(ctx, from, end, opts)
	})
	if err != nil {
		return nil, err
	}
	keys, size := int64(len(page.KVs)), 0
	for _, kv := range page.KVs {
		size += len(kv.Key) + len(kv.Value)
	}
	p.more = end != nil && keys == opts.Limit
	if p.more {
		p.from = slices.Concat(page.KVs[keys-1].Key, []byte{0})
		p.opts.Limit = max(1, min(4*keys, mostPagerKeys, keys*pagerBytes/int64(max(1, size))))
	}
	return page, nil
}

// eachKey visits every key under a prefix, in order. rev is as for a pager.
func (s *Store) eachKey(prefix string, rev int64, visit func(*mvccpb.KeyValue)) error {
	key, end := keyspace.Prefix(prefix)
	for p := s.pager(key, end, rev); p.more; {
		page, err := p.next(s.failed)
		if err != nil {
			return err
		}
		for _, kv := range page.KVs {
			visit(kv)
		}
	}
	return nil
}
