package console

import (
	"bytes"
	"context"
	"errors"
	"net/http"
	"strconv"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/mvcc"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/inspect"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
)

const (
	// maxValueBytes is how much of a value is shown, and maxPastBytes how much of each in a history.
	maxValueBytes = 256 << 10
	maxPastBytes  = 64 << 10

	// One request for history ends at the first of these.
	historyChanges  = 20
	historyBytes    = 4 << 20
	historyPatience = 200 * time.Millisecond
)

var errNotMirrored = refuse(http.StatusUnprocessableEntity, "That is outside this proxy's mirror_prefix. Use etcdctl, or the console of a proxy that mirrors it.")

type (
	hotRow struct {
		inspect.HotKey
		Key wireKey `json:"key"`
	}
	sizeRow struct {
		inspect.Size
		Prefix wireKey `json:"prefix"`
	}
)

// children are those of a prefix. Keys and Bytes count also those that are left out.
type children struct {
	list[sizeRow]
	Keys  int64 `json:"keys"`
	Bytes int64 `json:"bytes"`
}

// inspectPrefix lists what the visitor may read under the call's prefix.
func (c *Console) inspectPrefix(ctx context.Context, call call, noSizes bool) (inspect.KeyList, error) {
	prefix, err := call.text("prefix")
	if err != nil {
		return inspect.KeyList{}, err
	}
	within, err := c.gate.readable(ctx, call.visitor, keyspace.Under(prefix))
	if err != nil {
		return inspect.KeyList{}, err
	}
	return inspect.Keys(ctx, c.cluster, inspect.KeyQuery{Prefix: prefix, Within: within, Limit: maxRows, NoSizes: noSizes})
}

// keys goes through every key under a prefix, so it is not for polling.
func (c *Console) keys(ctx context.Context, call call) (children, error) {
	found, err := c.inspectPrefix(ctx, call, false)
	var listed int64
	rows := convert(found.Sizes, func(s inspect.Size) sizeRow {
		listed += s.Keys
		return sizeRow{s, wireKey(s.Prefix)}
	})
	return children{list[sizeRow]{rows, listed < found.Keys}, found.Keys, found.Bytes}, err
}

func (c *Console) hot(ctx context.Context, call call) (list[hotRow], error) {
	found, err := c.inspectPrefix(ctx, call, true)
	return list[hotRow]{convert(found.Hot, func(k inspect.HotKey) hotRow {
		if !call.visitor.root {
			k.Client = ""
		}
		return hotRow{k, wireKey(k.Key)}
	}), found.Truncated}, err
}

// A version is a key's state after one change.
type version struct {
	Revision int64 `json:"revision"`
	Deleted  bool  `json:"deleted,omitempty"`
	// Value is the first of Size bytes.
	Value []byte `json:"value,omitempty"`
	Size  int    `json:"size"`

	Created int64 `json:"created,omitempty"`
	Version int64 `json:"version,omitempty"`
	// Lease is in hexadecimal, as etcdctl shows it.
	Lease string `json:"lease,omitempty"`
}

func versionOf(kv *mvccpb.KeyValue, most int) version {
	v := version{
		Revision: kv.ModRevision, Value: bytes.Clone(kv.Value[:min(len(kv.Value), most)]), Size: len(kv.Value),
		Created: kv.CreateRevision, Version: kv.Version,
	}
	if kv.Lease != 0 {
		v.Lease = strconv.FormatUint(uint64(kv.Lease), 16)
	}
	return v
}

// A keyRead is of a key that etcd lets the visitor read. Its revision is 0 for the latest.
type keyRead struct {
	store    *mirror.Store
	key      []byte
	revision int64
}

func (c *Console) beginRead(ctx context.Context, call call) (keyRead, error) {
	key, keyErr := call.required("key")
	revision, revisionErr := call.revision()
	if err := errors.Join(keyErr, revisionErr); err != nil {
		return keyRead{}, err
	}
	if _, err := c.gate.readable(ctx, call.visitor, keyspace.RangeOf([]byte(key), nil)); err != nil {
		return keyRead{}, err
	}
	if !c.cluster.Mirror.Covers([]byte(key), nil) {
		return keyRead{}, errNotMirrored
	}
	store, err := c.cluster.Mirror.Latest(ctx)
	return keyRead{store, []byte(key), revision}, err
}

func (c *Console) key(ctx context.Context, call call) (version, error) {
	read, err := c.beginRead(ctx, call)
	if err != nil {
		return version{}, err
	}
	resp, err := read.store.Range(ctx, &pb.RangeRequest{Key: read.key, Revision: read.revision})
	switch {
	case errors.Is(err, mvcc.ErrCompacted):
		return version{}, refuse(http.StatusGone, "etcd has compacted that revision. The oldest that is left is %d.", read.store.Horizon())
	case errors.Is(err, mvcc.ErrFutureRev):
		return version{}, refuse(http.StatusNotFound, "There is no such revision yet. The latest is %d.", read.store.Rev())
	case err != nil:
		return version{}, err
	case len(resp.Kvs) == 0:
		return version{}, refuse(http.StatusNotFound, "There is no such key. If it was deleted, its history shows when.")
	}
	return versionOf(resp.Kvs[0], maxValueBytes), nil
}

// A history is some of a key's changes, newest first.
type history struct {
	Rows []version `json:"rows"`
	// Next is the revision to ask for in order to go on, or 0 at the end.
	Next      int64 `json:"next"`
	Compacted int64 `json:"compacted"`
}

func (c *Console) history(ctx context.Context, call call) (history, error) {
	read, err := c.beginRead(ctx, call)
	if err != nil {
		return history{}, err
	}
	found, err := read.store.Versions(ctx, mirror.VersionQuery{
		Key: read.key, From: read.revision, Limit: historyChanges, Bytes: historyBytes, Patience: historyPatience,
	})
	return history{convert(found.Events, func(ev *mvccpb.Event) version {
		v := versionOf(ev.Kv, maxPastBytes)
		v.Deleted = ev.Type == mvccpb.Event_DELETE
		return v
	}), found.Next, read.store.Compacted()}, err
}
