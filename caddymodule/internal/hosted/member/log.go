package member

import (
	"bytes"
	"errors"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/txn"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

var (
	// flagAdvice begins the warnings that etcd gives at every start, about flags of its own program.
	// The last comes with auth off too, so the manual gives that advice instead.
	flagAdvice = []string{
		"Running http and grpc server on single port",
		"it isn't recommended to use default name",
		"simple token is not cryptographically signed",
	}
	// listenerErrors begins what etcd logs when a listener closes, even if it was told to stop.
	listenerErrors = []string{
		"setting up serving from embedded etcd failed",
		"stopping insecure grpc server", "stopped insecure grpc server",
		"stopping secure grpc server", "stopped secure grpc server",
	}
)

// A filterCore leaves out those of etcd's warnings and errors that come with every start and stop,
// and passes the fields of the other entries through redact.
type filterCore struct {
	zapcore.Core
	stopping *atomic.Bool
}

func (c filterCore) With(fields []zapcore.Field) zapcore.Core {
	return filterCore{c.Core.With(redact(fields)), c.stopping}
}

func (c filterCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	begins := func(prefix string) bool { return strings.HasPrefix(entry.Message, prefix) }
	routine := slices.ContainsFunc(flagAdvice, begins) || (c.stopping.Load() && slices.ContainsFunc(listenerErrors, begins))
	if routine || !c.Enabled(entry.Level) {
		return checked
	}
	return checked.AddCore(entry, c)
}

// Write goes through the inner core's Check, which is where Caddy chooses among its logs.
func (c filterCore) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	c.Core.Check(entry, nil).Write(redact(fields)...)
	return nil
}

// operation finds the kind of request in etcd's text of one. Whatever it matches is safe to log.
var operation = regexp.MustCompile(`\b(authenticate|auth_(enable|disable|status|user|role)|txn|put|delete_range|compaction|lease_(grant|revoke|checkpoint)|alarm)`)

// redact cuts the requests in etcd's log fields down to their kind. etcd quotes a request that is
// slow or fails: a login with the secret part of its token, and others with their keys, which hold
// the token where the member serves etcd's discovery protocol.
func redact(fields []zapcore.Field) []zapcore.Field {
	kept := make([]zapcore.Field, 0, len(fields))
	for _, field := range fields {
		switch field.Key {
		case "request":
			kept = append(kept, zap.String(field.Key, operation.FindString(field.String)))
		case "request content", "request key", "raft-request", "raftReq", "token":
		default:
			kept = append(kept, field)
		}
	}
	return kept
}

// CheckRedaction fails if the token of a slow login would reach the log. redact knows etcd's log
// fields by their names, which another release of etcd may change.
func CheckRedaction() error {
	const secret = "secret-prefix"
	var logged bytes.Buffer
	core := zapcore.NewCore(zapcore.NewJSONEncoder(zapcore.EncoderConfig{}), zapcore.AddSync(&logged), zap.WarnLevel)
	login := &pb.InternalRaftRequest{Authenticate: &pb.InternalAuthenticateRequest{Name: "root", SimpleToken: secret}}
	txn.WarnOfExpensiveRequest(zap.New(filterCore{core, new(atomic.Bool)}), 0, time.Now().Add(-time.Second), &pb.InternalRaftStringer{Request: login}, nil, nil)
	if strings.Contains(logged.String(), secret) {
		return errors.New("a hosted member would log the token of a slow login")
	}
	return nil
}
