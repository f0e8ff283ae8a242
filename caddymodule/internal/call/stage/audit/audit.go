// Package audit logs who did what. It has two stages. Log stands before all that refuse calls, and
// writes an entry as each ends. Witness stands after them, and learns what a call has done.
package audit

import (
	"context"
	"slices"
	"strconv"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

// Log is the first of the two stages.
type Log struct {
	To *zap.Logger
	// All is whether calls are logged that cannot change the cluster.
	All bool
}

// Concerns leaves out the streams that are never logged. Whether another call writes may depend on
// its request.
func (s Log) Concerns(m *call.Method) bool {
	return s.All || m.Shape == call.Unary || !m.Has(call.Harmless)
}

type recordKey struct{}

// Handle logs a stream when that ends, long after it has returned.
func (s Log) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	r := new(record)
	c.AlsoOnWatch(r.name)
	c.Stream.Defer(func(st *status.Status) {
		if c.Writes || s.All {
			s.write(c, r, st)
		}
	})
	return next(context.WithValue(ctx, recordKey{}, r), c)
}

// A record goes to the audit log when its call ends. It is given keys, and never a
// value, a password or a token.
type record struct {
	// revision is that of the last reply.
	revision int64
	// granted is the ID of a new lease.
	granted int64

	keys, deleted keyList
	ranges        []keyRange
	// described says that the keys are those of the steps that ran, and unnamed that those have
	// deleted keys which they do not name.
	described, unnamed bool
	// incomplete says that keys are missing, and unsure that another call may have deleted them.
	incomplete, unsure bool
}

// name takes a nil key for none. A request may name any number of keys, at no cost to its caller,
// so only the first are kept.
func (r *record) name(key, end []byte) {
	if key == nil {
		return
	}
	if len(r.keys.list) == entryKeys && !r.keys.has(key) {
		r.incomplete = true
		return
	}
	r.keys.add(key)
	if len(end) > 0 && len(r.ranges) < entryKeys {
		r.ranges = append(r.ranges, keyRange{cutKey(key), cutKey(end)})
	}
}

// nameAll takes a request, or a step of one.
func (r *record) nameAll(req proto.Message) {
	for t := range call.Touches(req) {
		if t.Reads() || t.Writes() {
			r.name(t.Key(), t.End())
		}
	}
}

// write logs one entry, or as many as it takes to list each key that the call has deleted.
func (s Log) write(c *call.Call, r *record, st *status.Status) {
	if !r.described {
		r.nameAll(c.Message)
	}
	common := []zap.Field{
		zap.String("client", string(c.Account.Name())), zap.String("remote_ip", c.Caller.IP), zap.String("method", c.Method.Name),
		zap.Stringer("code", st.Code()), zap.Int64("revision", r.revision), zap.Duration("duration", time.Since(c.Began)),
	}
	if r.incomplete || c.Message == nil && !c.Small() {
		common = append(common, zap.Bool("truncated", true))
	}
	if r.unsure {
		common = append(common, zap.Bool("unsure", true))
	}
	common = append(common, r.subjects(c.Message, st)...)

	parts := max(1, r.keys.parts(), r.deleted.parts())
	for part := range parts {
		fields := append(slices.Clip(common), zap.Strings("keys", r.keys.part(part)))
		if part == 0 && len(r.ranges) > 0 {
			fields = append(fields, zap.Objects("ranges", r.ranges))
		}
		if deleted := r.deleted.part(part); len(deleted) > 0 {
			fields = append(fields, zap.Strings("deleted", deleted))
		}
		if parts > 1 {
			fields = append(fields, zap.Int("part", part+1), zap.Int("parts", parts))
		}
		s.To.Info("call", fields...)
	}
}

// subjects returns the lease, user and role that a call was about.
func (r *record) subjects(req proto.Message, st *status.Status) (fields []zap.Field) {
	text := func(name, value string) { fields = append(fields, zap.String(name, cutKey([]byte(value)))) }
	lease := func(id int64) { text("lease", strconv.FormatUint(uint64(id), 16)) }
	switch req := req.(type) {
	case *pb.LeaseGrantRequest:
		if r.granted != 0 {
			lease(r.granted)
		}
	case *pb.LeaseRevokeRequest:
		lease(req.ID)
	case *pb.AuthenticateRequest:
		// The name in a login that failed may be a password in the wrong box.
		if st.Code() == codes.OK {
			text("user", req.Name)
		}
	case *pb.AuthUserAddRequest, *pb.AuthUserDeleteRequest, *pb.AuthUserChangePasswordRequest:
		text("user", req.(interface{ GetName() string }).GetName())
	case *pb.AuthUserGrantRoleRequest:
		text("user", req.User)
		text("role", req.Role)
	case *pb.AuthUserRevokeRoleRequest:
		text("user", req.Name)
		text("role", req.Role)
	case *pb.AuthRoleAddRequest, *pb.AuthRoleGrantPermissionRequest:
		text("role", req.(interface{ GetName() string }).GetName())
	case *pb.AuthRoleDeleteRequest, *pb.AuthRoleRevokePermissionRequest:
		text("role", req.(interface{ GetRole() string }).GetRole())
	}
	return fields
}

// An entry lists at most entryKeys keys, of up to keySize bytes each.
const (
	entryKeys = 1000
	keySize   = 512
)

func cutKey(key []byte) string {
	if len(key) > keySize {
		return keyspace.Text(key[:keySize]).String() + "…"
	}
	return keyspace.Text(key).String()
}

// A keyList has each key once, in order of arrival.
type keyList struct {
	list []string
	set  map[string]bool
}

func (l *keyList) has(key []byte) bool { return l.set[cutKey(key)] }

func (l *keyList) add(key []byte) {
	if l.set == nil {
		l.set = map[string]bool{}
	}
	if text := cutKey(key); !l.set[text] {
		l.list, l.set[text] = append(l.list, text), true
	}
}

// addDistinct is add for keys that differ from each other, of which there may be millions.
func (l *keyList) addDistinct(text string) {
	if !l.set[text] {
		l.list = append(l.list, text)
	}
}

// parts is how many entries the list takes.
func (l *keyList) parts() int { return (len(l.list) + entryKeys - 1) / entryKeys }

func (l *keyList) part(i int) []string {
	return l.list[min(i*entryKeys, len(l.list)):min((i+1)*entryKeys, len(l.list))]
}

type keyRange struct{ key, end string }

func (r keyRange) MarshalLogObject(out zapcore.ObjectEncoder) error {
	out.AddString("key", r.key)
	out.AddString("range_end", r.end)
	return nil
}
