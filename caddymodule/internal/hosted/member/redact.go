package member

import (
	"regexp"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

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

// A redactingCore passes every entry's fields through redact.
type redactingCore struct{ zapcore.Core }

func (c redactingCore) With(fields []zapcore.Field) zapcore.Core {
	return redactingCore{c.Core.With(redact(fields))}
}

func (c redactingCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if !c.Enabled(entry.Level) {
		return checked
	}
	return checked.AddCore(entry, c)
}

// Write goes through the inner core's Check, which is where Caddy chooses among its logs.
func (c redactingCore) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	c.Core.Check(entry, nil).Write(redact(fields)...)
	return nil
}
